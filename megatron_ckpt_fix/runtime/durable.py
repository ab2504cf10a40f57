"""Writes that survive a kill or a power cut, with rename and fsync alone."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .layout import SHARD, TEMPORARY, AnyPath, is_local


def sync(path: AnyPath) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no fsync.
            raise
    finally:
        os.close(descriptor)


def make_durable(checkpoint: AnyPath) -> None:
    """Syncs a folder, or a file's folder, apart from the shards, which the save has synced."""
    if not (is_local(checkpoint) and os.path.exists(checkpoint)):
        return
    top = Path(checkpoint) if os.path.isdir(checkpoint) else Path(checkpoint).parent
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(TEMPORARY)]
        for file in (Path(folder, name) for name in files if not SHARD.search(name)):
            if file.is_file() and os.access(file, os.W_OK):  # Else this job did not write it.
                sync(file)
        sync(folder)
    sync(top.parent)


@contextlib.contextmanager
def replacing(path: AnyPath, follow_link: bool = True) -> Iterator[str]:
    """Gives a name to write to. That file then takes the place of `path` in one step."""
    if not is_local(path):
        yield str(path)
        return
    target = Path(os.path.realpath(path) if follow_link else path)
    temporary = target.with_name(TEMPORARY + target.name)
    try:
        yield str(temporary)
        if target.exists():
            with contextlib.suppress(PermissionError):  # Some mounts have one mode for all files.
                shutil.copymode(target, temporary)
        sync(temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    sync(target.parent)
