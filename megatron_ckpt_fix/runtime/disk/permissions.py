"""Stock writes into the old file, which keeps its permissions. Our new file must be given them."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..paths import TEMPORARY

_ACLS = ("system.posix_acl_access", "system.nfs4_acl")


def is_read_only(path: Path) -> bool:
    return os.path.exists(path) and not os.access(path, os.W_OK, effective_ids=True)


def are_replaceable(folder: Path, names: Iterable[str]) -> bool:
    """Not so if one is a link, or has an owner or a group that a new file of ours cannot have."""
    found = [os.lstat(folder / name) for name in names if os.path.lexists(folder / name)]
    if not all(stat.S_ISREG(each.st_mode) for each in found):
        return False

    def can_have(user: int, group: int) -> bool:
        groups = {group, os.getegid(), *os.getgroups()}
        return all(each.st_uid == user and each.st_gid in groups for each in found)

    if os.geteuid() == 0 or can_have(os.geteuid(), os.getegid()):
        return True
    # A setgid folder gives its group to new files, and some mounts have one owner for all.
    with tempfile.TemporaryFile(dir=folder, prefix=TEMPORARY) as probe:
        new = os.fstat(probe.fileno())
    return can_have(new.st_uid, new.st_gid)


def pass_on(old: Path, new: Path) -> None:
    """The owner, group, access control list and mode, as far as the file system lets us."""
    if not os.path.exists(old):
        return
    wanted, found = os.stat(old), os.stat(new)
    if wanted.st_gid != found.st_gid:
        with _if_possible():
            os.chown(new, -1, wanted.st_gid)
    for name in _ACLS if hasattr(os, "getxattr") else ():
        with _if_possible():
            if name in os.listxattr(old):
                os.setxattr(new, name, os.getxattr(old, name))
            elif name in os.listxattr(new):  # From the folder's default.
                os.removexattr(new, name)
    if wanted.st_mode != found.st_mode:
        with _if_possible():
            os.chmod(new, stat.S_IMODE(wanted.st_mode))
    if wanted.st_uid != found.st_uid:
        with _if_possible():
            os.chown(new, wanted.st_uid, -1)


def mode_to_hide(files: Iterable[Path]) -> int:
    """For a new folder that shuts out those who may not read one of these."""
    modes = {os.stat(file).st_mode for file in files if os.path.exists(file)}
    group = stat.S_IRWXG if all(mode & stat.S_IRGRP for mode in modes) else 0
    others = stat.S_IRWXO if all(mode & stat.S_IROTH for mode in modes) else 0
    return stat.S_IRWXU | group | others


def make_private(folder: Path) -> None:
    with _if_possible():
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (
            errno.EPERM,
            errno.EACCES,
            errno.EINVAL,
            errno.ENOTSUP,
            errno.ENOSYS,
        ):
            raise
