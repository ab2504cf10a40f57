"""Removes what is left of saves that will never be committed."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from .. import joint_save
from ..collectives import rank
from ..disk import first_save
from ..disk.journal import read_journal
from ..errors import CheckpointFixError
from ..paths import CONFIG, FIRST_STAGING, STAGING, AnyPath
from .shard_owners import own_shards


@contextlib.contextmanager
def discarding_on_error(folder: AnyPath) -> Iterator[None]:
    """For the steps before the commit. Only the files of the save in question are touched."""
    try:
        yield
    except BaseException:  # torch's CheckpointException is not an Exception.
        save = None if joint_save.withdraw() else joint_save.writing_to(folder)
        if save and save.staging and not save.ending.is_holding:  # Else the commit clears up.
            save.close()
            save.when_over()
            # Each rank its own, since the launcher may end rank 0 as soon as another has exited.
            written = Path(save.folder)
            if written == save.staging or not os.path.lexists(written / CONFIG):
                remove_files(written, [*own_shards(written, save.separation_hint), *save.written])
            if rank() == 0:
                _remove(save.staging)
        raise


def clear_leftovers(folder: Path, in_use: Collection[str]) -> None:
    """What cannot be removed only takes space, and must not cost the new checkpoint."""
    try:
        names, interrupted = set(os.listdir(folder)), read_journal(folder)
    except (OSError, CheckpointFixError):  # Then any of them may be a part of the checkpoint.
        return
    for name in names.difference(in_use, [interrupted.staging] if interrupted else []):
        if name.startswith(STAGING):
            _remove(folder / name)


def _remove(staging: Path) -> None:
    """It goes last, since it marks the files beside it as unfinished."""
    if staging.name.startswith(FIRST_STAGING):
        with contextlib.suppress(OSError):
            if first_save.is_uncommitted(names := os.listdir(staging.parent)):
                remove_files(staging.parent, filter(first_save.is_written_in_place, names))
    shutil.rmtree(staging, ignore_errors=True)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            (folder / name).unlink()
