"""Follows which checkpoint a job came from, and writes that into each of its saves.

Only rank 0 does anything here, and nothing here is a collective.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import kinds
from ..collectives import rank
from ..disk import ancestry
from ..disk.ancestry import Record
from ..disk.run_folder import BOTH_TRACKERS
from ..disk.saves import is_trackable, save_at
from ..errors import CheckpointFixError
from ..joint_save import staging_of, with_folder
from ..log import log_warning
from ..paths import CONFIG, RUN_CONFIG, STAGING, TRAIN_STATE, AnyPath, is_local
from ..trees import OF_MEGATRON, leaves
from .open_run import open_run, other_home_of, real, root_of


class _Origin(NamedTuple):
    folder: Path
    record: Record
    is_resume: bool


class _Job:
    def __init__(self) -> None:
        # By their parent folder, since a process may also load a critic or a reference model.
        self.loaded: dict[Path, _Origin] = {}
        self.saved: _Origin | None = None
        self.files: tuple[str, ...] = ()


_job = _Job()


def note_load(checkpoint: AnyPath, template: Any) -> None:
    """For a load that has gone through."""
    if rank() == 0 and is_local(checkpoint):
        note_origin(checkpoint, _holds_optimizer(template))


def note_origin(checkpoint: AnyPath, is_resume: bool) -> None:
    """Weights alone may be a reference model's, so they overrule neither a resume nor a save."""
    if rank() != 0 or (_job.saved and not is_resume):
        return
    folder = _in_its_home(checkpoint)
    if _job.saved:
        _job.loaded, _job.saved = {}, None
    earlier = _job.loaded.get(folder.parent)
    if is_resume or not (earlier and earlier.is_resume):
        _job.loaded.pop(folder.parent, None)  # So that the last one loaded comes last.
        _job.loaded[folder.parent] = _Origin(folder, _record_of(folder), is_resume)


def note_loop_load(loaded: object, load: AnyPath, optimizer: object) -> None:
    """For the loops' other formats. `loaded` is a folder, a file in one, or no path at all."""
    if rank() != 0 or not is_local(load):
        return
    if isinstance(loaded, str | os.PathLike):
        folders = [each for each in (Path(loaded), *Path(loaded).parents[:2]) if _is_save(each)]
        if folders:
            if not (folders[0] / CONFIG).exists():  # Else `note_load` has seen more of it.
                note_origin(folders[0], optimizer is not None)
            return
    # A local checkpoint has no record. It was saved after the tracked one, by that run.
    with contextlib.suppress(CheckpointFixError, OSError):  # Then it has no known ancestors.
        if tracked := open_run(real(load)).tracked_in(real(load)):
            note_origin(tracked.folder, optimizer is not None)


def expect_bridge_files() -> None:
    """Megatron-Bridge adds them once the next save is in place, and cannot resume without them."""
    _job.files = (TRAIN_STATE, RUN_CONFIG)


def record_save(written: AnyPath, state: Any) -> None:
    """`written` is the checkpoint's folder, or the staging folder in it."""
    if rank() == 0 and is_local(written):
        has_optimizer = _holds_optimizer(state)
        with_folder(written, lambda folder: record_in(Path(staging_of(folder)), has_optimizer))


def record_loop_save(checkpoint: AnyPath, has_optimizer: bool) -> None:
    """For the loops' other formats, which Megatron-Core's `save` does not see."""
    if rank() != 0 or not is_local(checkpoint):
        return
    folder = Path(checkpoint)
    if folder.suffix == ".pt":  # The legacy format, which has no list of its own files.
        folder = folder.parents[1]
        _job.files = tuple(sorted(str(f.relative_to(folder)) for f in folder.glob("mp_rank*/*.pt")))
    record_in(folder, has_optimizer)
    copy_to_head(folder)


def record_in(written: Path, has_optimizer: bool) -> None:
    folder = _in_its_home(written.parent if written.name.startswith(STAGING) else written)
    if not written.is_dir() or (_job.saved and _job.saved.folder in folder.parents):
        return  # ModelOpt saves its own state inside the checkpoint.
    record = _next_record(folder)._replace(has_optimizer=has_optimizer, files=_job.files)
    _job.saved, _job.files = _Origin(folder, record, True), ()
    with _only_warning(folder):
        ancestry.write(written, record)


def copy_to_head(checkpoint: AnyPath) -> None:
    """Only beside a tracker: a loop without one may take all that it finds for checkpoints."""
    folder = _in_its_home(checkpoint)
    if is_trackable(folder.name) and any(
        os.path.exists(folder.with_name(n)) for n in BOTH_TRACKERS
    ):
        with _only_warning(folder):
            if record := ancestry.read(folder):
                ancestry.write_head(folder.parent, record._replace(name=folder.name))


def _next_record(folder: Path) -> Record:
    origins = [_job.saved] if _job.saved else list(_job.loaded.values())
    line: dict[str, int] = {}
    for branch, number in (each for origin in origins for each in origin.record.line.items()):
        line[branch] = max(number, line.get(branch, 0))
    branch = _job.saved.record.branch if _job.saved else os.urandom(6).hex()
    line[branch] = line.get(branch, 0) + 1
    now = max([time.time(), *(each.record.time + 0.001 for each in origins)])  # Clocks differ.
    record = Record(line, branch, now, folder.name)
    if other := other_home_of(folder.parent):
        record = record._replace(other_home=os.path.relpath(other, folder.parent))
    if not origins:
        return record
    parent = max(reversed(origins), key=lambda o: (o.folder.parent == folder.parent, o.is_resume))
    root = root_of(folder.parent)
    own = (each for each in _job.loaded.values() if root_of(each.folder.parent) == root)
    record = record._replace(unknown_to=max((each.record.unknown_to for each in own), default=-1))
    if parent.folder == folder:  # It is saved over, and this one takes its place.
        return record._replace(parent=parent.record.parent, parent_id=parent.record.parent_id)
    return record._replace(
        parent=os.path.relpath(parent.folder, folder), parent_id=parent.record.id
    )


def _record_of(folder: Path) -> Record:
    save = save_at(folder)
    if not save.record and is_trackable(folder.name):
        with contextlib.suppress(CheckpointFixError, OSError):  # A load needs nothing around it.
            return open_run(folder.parent).record_of(save)
    return save.record or Record({}, unknown_to=save.iteration or 0)


def _holds_optimizer(state: Any) -> bool:
    names = (f"{path[:1]} {getattr(leaf, 'key', '')}" for path, leaf in leaves(state, OF_MEGATRON))
    return any("optim" in name for name in names)


def _is_save(folder: Path) -> bool:
    return bool(re.fullmatch(r"iter_[0-9]+|release", folder.name))


def _in_its_home(checkpoint: AnyPath) -> Path:
    """An iteration that is a link keeps its name."""
    path = Path(os.path.abspath(checkpoint))
    return real(path.parent) / path.name if is_trackable(path.name) else real(path)


@contextlib.contextmanager
def _only_warning(folder: Path) -> Iterator[None]:
    """An error on rank 0 alone would leave the others waiting, and the save may yet be whole."""
    try:
        yield
    except OSError as error:
        log_warning(f"the ancestry of {folder} could not be recorded: {error}", kinds.STORAGE)
