"""From the path that a user gave to a run's folder."""

import os
from pathlib import Path

from ...runtime.disk import ancestry
from ...runtime.disk.ancestry import Record
from ...runtime.disk.rollback import loses_to
from ...runtime.disk.run_folder import BOTH_TRACKERS, TEXT_TRACKER, RunFolder
from ...runtime.disk.saves import Save, is_trackable, saves_in
from ...runtime.disk.unfinished import was_begun
from ...runtime.errors import CheckpointFixError
from ...runtime.paths import (
    ANCESTRY,
    CONFIG,
    LATEST_TRAIN_STATE,
    NON_PERSISTENT,
    TRACKER,
    TRAIN_STATE,
    is_local,
)
from .. import limits
from ..reader.locate import read_step

VERLS_LOADER = "data.pt"  # In a step's folder.


def open_run(given: str, non_persistent: str | None = None) -> RunFolder:
    """The folder may be empty, and that of the non-persistent checkpoints need not exist yet."""
    root = _home(given)
    if not root.exists():
        raise CheckpointFixError(f"{given} does not exist")
    other = _usual_other_home(root) if non_persistent is None else _home(non_persistent)
    if other.resolve() == (root / NON_PERSISTENT).resolve():
        other = root / NON_PERSISTENT
    for file in (home / name for home in (root, other) for name in BOTH_TRACKERS):
        if file.exists() and not file.is_file():
            raise CheckpointFixError(f"{file} is not a file")
        limits.check_file_size(file, limits.TEXT_BYTES)
    run = RunFolder(root, read_step, [other], BOTH_TRACKERS, find_record)
    if _reads_only_text(run):
        run = RunFolder(root, read_step, [other], TEXT_TRACKER, find_record)
    _admit_unrecorded_steps(run)
    return run


def disagreements(run: RunFolder, tip: Save | None = None) -> list[str]:
    """As a kill between the writes of a folder's two trackers leaves them.

    With a `tip`, another folder's do not count if both lose to it.
    """
    pairs = (
        [home / name for name in BOTH_TRACKERS]
        for home in run.homes
        if not (tip and home != tip.folder.parent and loses_to(run, home, tip))
    )
    return [
        f"{first} names {run.named[first].name}, but {second.name} names {run.named[second].name}"
        for first, second in pairs
        if first in run.named and second in run.named and run.named[first] != run.named[second]
    ]


def is_step_folder(folder: Path) -> bool:
    """verl's, which has the checkpoints of each role and part below it."""
    return folder.name.startswith("global_step_") and not os.path.exists(folder / CONFIG)


def find_record(folder: Path) -> Record | None:
    """A step's is that of its first role's first save, which a resume from any part follows."""
    if not is_step_folder(folder):
        return ancestry.read(folder)
    files = sorted(file for depth in range(4) for file in folder.glob("*/" * depth + ANCESTRY))
    roles = [file.relative_to(folder).parts[0] for file in files]
    own = (file.parent for file, role in zip(files, roles, strict=True) if role == roles[0])
    records = list(filter(None, map(ancestry.read, own)))
    if not records:
        return None
    return min(records, key=lambda record: record.time)._replace(
        name=folder.name, has_optimizer=any(record.has_optimizer for record in records), files=()
    )


def _usual_other_home(root: Path) -> Path:
    """Each folder must name the other, since a copy of a run names the original's."""
    other = _recorded_other_home(root)
    return other if other and _recorded_other_home(other) == root else root / NON_PERSISTENT


def _recorded_other_home(home: Path) -> Path | None:
    record = ancestry.read_head(home)
    if not record and os.access(home, os.R_OK):  # Its first save has no head.
        record = next((save.record for save in reversed(saves_in(home)) if save.record), None)
    is_named = record and record.other_home and "\0" not in record.other_home
    return Path(os.path.realpath(home / record.other_home)) if record and is_named else None


def _home(given: str) -> Path:
    if not is_local(given):
        raise CheckpointFixError(f"{given!r} is not a path on a file system")
    path = Path(os.path.realpath(given))
    if path.exists() and not path.is_dir():
        raise CheckpointFixError(f"{given} is a file: give the run's folder")
    names = os.listdir(path) if path.exists() else []
    if any(name in BOTH_TRACKERS or is_trackable(name) for name in names):
        return path
    is_legacy = any(name.startswith("mp_rank_") for name in names)
    is_named = bool(names) and is_trackable(path.name)
    if is_legacy or is_named or was_begun(path):
        above = Path(os.path.abspath(given)).parent
        raise CheckpointFixError(
            f"{given} is one checkpoint: give the run's folder, such as {above}"
        )
    return path


def _admit_unrecorded_steps(run: RunFolder) -> None:
    """A part's record cannot know the numbers of the steps that were saved without the fixes."""
    steps = [save for save in run.saves if is_step_folder(save.folder)]
    first = min((save.iteration or 0 for save in steps if save.record), default=0)
    last = max((n for save in steps if (n := save.iteration or 0) < first), default=-1)
    for at, save in enumerate(run.saves):
        if save.record and is_step_folder(save.folder):
            unknown_to = max(last, save.record.unknown_to)
            run.saves[at] = save._replace(record=save.record._replace(unknown_to=unknown_to))


def _reads_only_text(run: RunFolder) -> bool:
    """Whether a loop that writes no train state has gone on where another one had left its own."""

    def named(name: str) -> Save | None:
        folder = run.named.get(run.root / name)
        return run.save_at(folder) if folder else None

    text, state = named(TRACKER), named(LATEST_TRAIN_STATE)
    if not (text and state) or text.folder == state.folder:
        return False
    return text.written > state.written and not os.path.exists(text.folder / TRAIN_STATE)
