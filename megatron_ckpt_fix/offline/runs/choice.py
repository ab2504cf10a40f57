"""Which save a run should go on from."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...runtime.disk.run_folder import RunFolder
from ...runtime.disk.saves import Save, folder_of
from ...runtime.errors import CheckpointFixError
from .folder import VERLS_LOADER, is_step_folder
from .health import DAMAGED, UNVERIFIED, WHOLE, Health


class Choice(NamedTuple):
    target: Save | None
    damaged: list[tuple[Save, str]]  # Those that were tried before it, each with its reason.
    notes: list[str]


def ancestors_of(run: RunFolder, tip: Save) -> list[Save]:
    """Those that a tracker can name, the newest first. `release` is where a run starts."""
    line = run.line_of(tip) if tip.iteration is not None else []
    return [save for save in line if save.folder != tip.folder and can_be_tracked(save)]


def can_be_tracked(save: Save) -> bool:
    """Not so `iter_5`, for which the loops would look in `iter_0000005`."""
    number = save.iteration
    return number is not None and folder_of(save.folder.parent, number) == save.folder


def choose(
    run: RunFolder, tip: Save, ancestors: Iterable[Save], judge: Callable[[Save], Health]
) -> Choice:
    """The first that is whole. Raises at one that is neither that nor proven damaged."""
    choice = Choice(None, [], [])
    health = _unfinished_step(run, tip) or judge(tip)
    if health.state == UNVERIFIED and tip.folder in run.named.values():
        return Choice(tip, [], [unverified(health)])
    if _is_whole(tip, health, choice):
        return Choice(tip, [], health.remarks)
    record, fallback = run.record_of(tip), None
    needs_optimizer = record.has_optimizer if record.branch else health.has_optimizer
    for save in ancestors:
        if not _is_whole(save, health := judge(save), choice):
            continue
        if health.has_optimizer or needs_optimizer is False:
            return Choice(save, choice.damaged, [*choice.notes, *health.remarks])
        choice.notes.append(f"{save.folder} holds no optimizer state, and was passed over.")
        fallback = fallback or save
    if needs_optimizer is None and fallback:  # Nothing shows that this run saves its optimizer.
        return Choice(fallback, choice.damaged, [])
    return choice


def unverified(health: Health) -> str:
    return f"{health.reason}, and was not verified."


def unknown_ancestry(save: Save) -> str:
    return (
        f"The ancestry is unknown, since not every save has a record: {save.folder.name} was "
        "chosen by its number."
    )


def _is_whole(save: Save, health: Health, choice: Choice) -> bool:
    if health.state == DAMAGED:
        choice.damaged.append((save, health.reason))
    elif health.state != WHOLE:
        earlier = "".join(f"{reason}. " for _, reason in choice.damaged[:1])
        way = f". To resume from it unverified, give `rollback` the option --to {save.iteration}"
        raise CheckpointFixError(
            f"{earlier}{save.folder.name} may be whole, but was not verified: {health.reason}"
            + (way if health.state == UNVERIFIED else "")
        )
    return health.state == WHOLE


def _unfinished_step(run: RunFolder, save: Save) -> Health | None:
    """verl writes this file last. Users remove it from a tracked step to restart their data."""
    path = save.folder / VERLS_LOADER
    if save.folder in run.named.values() or not is_step_folder(save.folder) or path.exists():
        return None
    is_usual = any((other.folder / VERLS_LOADER).exists() for other in run.saves)
    reason = f"{save.folder} is an unfinished save: {path} is missing"
    return Health(DAMAGED, reason) if is_usual else None
