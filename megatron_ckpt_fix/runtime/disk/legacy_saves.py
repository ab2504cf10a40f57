"""Reports a save in Megatron-LM's legacy format, whose start and end two other helpers see."""

from .. import report
from ..paths import AnyPath

_under_way: list[report.Timer] = []  # At most one, since such a save is never asynchronous.


def note_start() -> None:
    _under_way[:] = [report.Timer("save", "torch")]


def note_sync(path: AnyPath) -> None:
    """Each rank syncs its file. Once all have, rank 0 syncs the folder, and the save is whole."""
    if _under_way and not str(path).endswith(".pt"):
        _under_way.pop().finish(path, asynchronous=False)
