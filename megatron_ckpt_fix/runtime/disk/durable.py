"""Writes that survive a kill or a power cut, with rename and fsync alone."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from ..paths import SHARD, TEMPORARY, AnyPath, is_local
from . import legacy_saves, permissions

# How file systems say that they have no fsync, or none for folders.
_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_NO_FOLDER_SYNC = (*_NO_SYNC, errno.EACCES, errno.EPERM, errno.EBADF, errno.EISDIR, errno.EROFS)


def sync(path: AnyPath) -> None:
    """Does nothing where it cannot be done, as for a folder that we may enter but not read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (_NO_FOLDER_SYNC if os.path.isdir(path) else _NO_SYNC):
            raise
    finally:
        os.close(descriptor)


def make_durable(checkpoint: AnyPath) -> None:
    """Syncs a folder, or a file's folder, apart from the shards, which the save has synced."""
    if is_local(checkpoint) and os.path.exists(checkpoint):
        _sync_tree(Path(checkpoint) if os.path.isdir(checkpoint) else Path(checkpoint).parent)
    legacy_saves.note_sync(checkpoint)


def _sync_tree(top: Path) -> None:
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(TEMPORARY)]
        for file in (Path(folder, name) for name in files if not SHARD.search(name)):
            if os.path.isfile(file) and os.access(file, os.W_OK):  # Else this job did not write it.
                sync(file)
        sync(folder)
    sync(top.parent)


@contextlib.contextmanager
def replacing(path: AnyPath, follow_link: bool = True) -> Iterator[str]:
    """Gives a name to write to. That file then takes the place of `path` in one step.

    With `follow_link` this stands in for stock's write into `path`. Where a new file would not
    come to the same, the name is `path` itself, so that the write succeeds or fails as on stock.
    """
    if not is_local(path):
        yield str(path)
        return
    target = Path(os.path.realpath(path) if follow_link else path)
    temporary = target.with_name(TEMPORARY + target.name)
    if follow_link and not _can_stand_in(temporary, target):
        yield str(path)
        sync(path)
        return
    try:
        temporary.unlink(missing_ok=True)  # A killed job's, which may have another mode.
        if follow_link:  # First, since the write may set a mode of its own.
            temporary.touch()
            permissions.pass_on(target, temporary)
        yield str(temporary)
        if not follow_link:
            permissions.pass_on(target, temporary)
        sync(temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    sync(target.parent)


def _can_stand_in(temporary: Path, target: Path) -> bool:
    folder = target.parent
    if not os.path.isdir(folder) or any(map(permissions.is_read_only, (folder, temporary, target))):
        return False
    has_other_names = target.exists() and target.stat().st_nlink > 1
    return not has_other_names and permissions.are_replaceable(folder, [target.name])
