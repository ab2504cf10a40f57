"""Notes and warnings: logged and reported on rank 0. A warning of a strict kind is raised."""

from . import console, kinds, report, settings
from .errors import CheckpointFixError


def warn(message: str, kind: str) -> None:
    """For a problem that every rank finds alike."""
    raise_if_strict(message, kind)
    log_warning(message, kind)


def raise_if_strict(message: str, kind: str) -> None:
    if settings.strict(kind):
        report.record("warning", kind=kind, message=message, raised=True)
        raise CheckpointFixError(f"{message} [{kind}] (an error, since {settings.STRICT} is set)")


def log_warning(message: str, kind: str) -> None:
    """Never raises, so it suits a problem that only some ranks find."""
    report.record("warning", kind=kind, message=message, raised=False)
    console.show_warning(message, kind)


def log_note(message: str) -> None:
    console.show_note(message)


def unverified(message: str) -> None:
    """For a resume that could not be compared: a note, unless the user has asked for an error."""
    raise_if_strict(message, kinds.UNVERIFIED)
    log_note(f"{message} [{kinds.UNVERIFIED}]")
