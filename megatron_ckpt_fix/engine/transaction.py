"""Replaces several files of a tree: all of them, or none.

New contents are first staged beside their files. A journal then marks the point of no return,
and renames follow. A detached child does this, so killing the command cannot stop it halfway:
that would leave a Megatron which imports helpers that are not there, until someone ran it again.
If the child or the machine dies too, the next run finishes what the journal lists.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import stat
from collections.abc import Iterator
from pathlib import Path

from ..runtime.errors import require_version
from .folder import TreeError, inside

JOURNAL = ".megatron-ckpt-fix.journal"
_STAGED = ".ckpt-fix-staged"
_VERSION = 1


@contextlib.contextmanager
def locked(root: Path) -> Iterator[None]:
    """Keeps two runs apart, where the file system can lock a folder."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS and some Lustre mounts cannot.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def unwritable(root: Path, path: str) -> Path | None:
    """The file or folder whose permissions forbid a change. They bind root as well."""
    file = _target(root, path)
    folder = next(parent for parent in file.parents if parent.exists())
    for each in (file, folder):
        if each.exists() and not (each.stat().st_mode & 0o222 and os.access(each, os.W_OK)):
            return each
    return None


def commit(root: Path, changes: dict[str, bytes | None]) -> None:
    """None deletes a file."""
    if not changes:
        return
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            os.setsid()
            _stage(root, changes)
            finish(root)
            status = 0
        except OSError as error:
            os.write(writer, str(error).encode(errors="replace"))
        finally:
            os._exit(status)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        problem = pipe.read() or "the writing process died"
    if os.waitpid(child, 0)[1]:
        after = "Run it again to finish" if (root / JOURNAL).exists() else "Nothing was changed"
        raise TreeError(f"{problem}. {after}")


def finish(root: Path) -> None:
    """Carry out the journal, if there is one. Harmless to repeat."""
    journal = root / JOURNAL
    if not journal.exists():
        return
    try:
        listed = json.loads(journal.read_text())
        require_version(listed["version"], _VERSION, journal, TreeError)
        replaced, deleted = (
            [_target(root, p) for p in listed[key]] for key in ("replace", "delete")
        )
    except (ValueError, KeyError, TypeError) as error:
        raise TreeError(f"{journal} is damaged ({error!r}): restore the tree") from None
    for file in replaced:
        if _staged(file).exists():
            _staged(file).replace(file)
    for file in deleted:
        file.unlink(missing_ok=True)
    _sync_folders(replaced + deleted)
    _remove_empty({file.parent for file in deleted} - {root})
    journal.unlink()


def _stage(root: Path, changes: dict[str, bytes | None]) -> None:
    written = {path: data for path, data in changes.items() if data is not None}
    listed = {"version": _VERSION, "replace": [*written], "delete": [*changes.keys() - written]}
    files = {_target(root, path): data for path, data in written.items()}
    files[root / JOURNAL] = json.dumps(listed).encode()
    new_folders = {folder for file in files for folder in file.parents if not folder.exists()}
    try:
        for folder in sorted(new_folders):
            folder.mkdir()
        for file, data in files.items():
            _write_beside(file, data)
        _sync_folders([*files, *new_folders])
        _staged(root / JOURNAL).replace(root / JOURNAL)
    except OSError:
        for file in files:
            _staged(file).unlink(missing_ok=True)
        _remove_empty(new_folders)
        raise


def _write_beside(file: Path, data: bytes) -> None:
    try:
        with _staged(file).open("wb") as stream:
            stream.write(data)
            if file.exists():
                was = file.stat()
                with contextlib.suppress(PermissionError):  # Only root may give a file away.
                    os.fchown(stream.fileno(), was.st_uid, was.st_gid)
                os.fchmod(stream.fileno(), stat.S_IMODE(was.st_mode))
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None


def _sync_folders(files: list[Path]) -> None:
    for folder in {file.parent for file in files if file.parent.exists()}:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_empty(folders: set[Path]) -> None:
    for folder in sorted(folders, reverse=True):  # The inner ones first.
        if folder.exists() and set(os.listdir(folder)) <= {"__pycache__"}:
            shutil.rmtree(folder)


def _target(root: Path, path: str) -> Path:
    return inside(root, path).resolve()  # A link stays a link.


def _staged(file: Path) -> Path:
    return file.with_name(f".{file.name}{_STAGED}")
