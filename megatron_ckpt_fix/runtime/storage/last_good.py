"""When a checkpoint is refused, names the newest whole one that it descends from."""

import contextlib
import functools
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from ..disk.family import Family
from ..disk.presence import require_present
from ..disk.run_folder import RunFolder
from ..disk.saves import Save, is_trackable, save_at, saves_beside
from ..disk.unfinished import was_begun
from ..errors import (
    CheckpointFixError,
    Damaged,
    is_proven_damage,
    megatrons_error,
    typed_like,
    way_to_stock,
)
from ..once import once_for_the_job, state_of
from ..paths import CONFIG, AnyPath, is_local
from ..settings import RECOVER
from . import attempt
from .indexed_folder import IndexedFolder
from .open_run import open_run, real

_BUDGET = 256 << 20  # The failing ranks wait while one of them reads this much.
_NONE = "No whole torch_dist checkpoint that it descends from was found: restore it from a backup"


@contextlib.contextmanager
def naming_alternative(
    parent: Path, refused: Path | None = None, fix: str | None = "all"
) -> Iterator[None]:
    """`fix` is the one that refuses, or None where there is no stock to go back to."""
    try:
        yield
    except Damaged as error:
        # A recovery has its own search, on rank 0.
        advice = [] if attempt.current() else [way_back(parent, refused, is_proven_damage(error))]
        text = ". ".join([str(error), *([way_to_stock(fix)] if fix else ()), *advice])
        raise typed_like(CheckpointFixError(text), error) from error.__cause__


def way_back(parent: Path, refused: Path | None = None, is_proven: bool = True) -> str:
    """Without `refused`, it is a tracker in `parent` that is of no use."""
    search = functools.partial(_way_back, parent, refused, is_proven)
    return once_for_the_job(f"way back {state_of(parent)} {refused} {is_proven}", search)


def ways_on(run: RunFolder, iteration: int | None = None) -> str:
    """With an iteration, the user has to name it, since no search would go there."""
    words = ["megatron-ckpt-fix", "rollback", str(run.root)]
    words += [] if iteration is None else ["--to", str(iteration)]
    for other in run.homes[1:2]:
        words += ["--non-persistent", str(other)] if other.parent != run.root else []
    other_way = f"launch with {RECOVER}=1" if iteration is None else f"give ckpt_step {iteration}"
    return f"To go on, run `{shlex.join(words)}`, or in Megatron-LM and Bridge {other_way}"


def refuse_unfinished(checkpoint: AnyPath) -> None:
    """Without metadata.json, the loops would take the folder for another format."""
    if not (is_local(checkpoint) and os.path.isdir(checkpoint)):
        return
    folder = Path(os.path.realpath(checkpoint))
    if not (folder / CONFIG).exists() and was_begun(folder):
        error = Damaged(
            f"{checkpoint} is not a distributed checkpoint. {folder} is an unfinished save: "
            f"{folder / CONFIG} is missing"
        )
        with naming_alternative(folder.parent, folder, "save-overwrites-in-place"):
            # The first is what a load raises, and the second what the loops do.
            raise typed_like(error, megatrons_error(), NotImplementedError)


def _way_back(parent: Path, refused: Path | None, is_proven: bool) -> str:
    try:
        if refused and not is_trackable(refused.name):
            return _naming(Family(saves_beside(refused)), save_at(refused), refused)
        run, refused = open_run(real(parent)), refused and real(parent) / refused.name
        tip = run.tip()
        start = run.save_at(refused) if refused else tip and tip.save
        if not start:
            return _NONE
        is_automatic = bool(is_proven and tip and tip.save.folder == start.folder)
        has_trackers = run.named or run.garbled or not refused
        return _naming(run, start, refused, run if has_trackers else None, is_automatic)
    except (CheckpointFixError, OSError) as error:
        return f"No other checkpoint can be named: {error}"


def _naming(
    family: Family,
    start: Save,
    refused: Path | None,
    run: RunFolder | None = None,
    is_automatic: bool = False,
) -> str:
    record = family.record_of(start)
    line = [save for save in family.line_of(start) if save.folder != refused]
    for save, is_read in _usable(line, record.has_optimizer):
        ways = [ways_on(run, None if is_automatic else save.iteration)] if run else []
        which = _newest(is_read, "ancestor" if family.is_known(save, start) else "checkpoint")
        unknown = "The ancestry is unknown. By its number, the"
        start_of_sentence = "The" if family.is_known(save, start) else unknown
        return ". ".join([*ways, f"{start_of_sentence} {which} is {save.folder}"])
    if record.branch and not record.parent:
        below = [each for each in family.saves if (each.iteration or 0) < (start.iteration or 0)]
        for save, is_read in _usable(below, record.has_optimizer):
            return (
                "Its job had loaded no checkpoint, so the others may be of another run. Below it, "
                f"the {_newest(is_read, 'checkpoint')} is {save.folder}"
            )
    return _NONE


def _usable(saves: list[Save], needs_optimizer: bool) -> Iterator[tuple[Save, bool]]:
    """With each, whether all of it has been read."""
    for save in saves:
        if needs_optimizer and save.record and not save.record.has_optimizer:
            continue
        try:
            require_present(save)
            is_torch_dist = (save.folder / CONFIG).exists()
            is_read = is_torch_dist and IndexedFolder(save.folder).verify(_BUDGET)
            is_unfinished = not is_torch_dist and was_begun(save.folder)
        except (CheckpointFixError, OSError):  # Then that one is no use either.
            continue
        if not is_unfinished:
            yield save, is_read


def _newest(is_read: bool, kind: str) -> str:
    return f"newest whole {kind}" if is_read else f"newest {kind} that looks complete"
