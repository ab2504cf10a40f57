"""What one load has made of its folder's small files, which many of its steps look at.

Each load starts afresh. Even within one, a file is read again if its status has changed.
"""

import contextlib
import contextvars
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..paths import CONFIG, AnyPath

_Value = TypeVar("_Value")


class _Memory:
    def __init__(self, folder: str) -> None:
        self.folder, self.is_held = folder, False
        self.files: dict[str, tuple[tuple[int, ...], Any]] = {}  # By name, a status and a value.


_memory: contextvars.ContextVar[_Memory | None] = contextvars.ContextVar("memory", default=None)


def start(folder: AnyPath) -> None:
    """For the first look at a folder that may be loaded. Within a load, it changes nothing."""
    memory = _memory_of(folder)
    if not (memory and memory.is_held):
        _memory.set(_Memory(os.path.realpath(folder)))


def hold(folder: AnyPath) -> None:
    """A load has begun, which goes on from the last `start` and ignores those before `release`."""
    memory = _memory_of(folder) or _Memory(os.path.realpath(folder))
    memory.is_held = True
    _memory.set(memory)


def release() -> None:
    if memory := _memory.get():
        memory.is_held = False


def recall(path: Path, read: Callable[[], _Value], afresh: bool = False) -> _Value:
    """All callers must make the same kind of value of one file, and must not change it."""
    memory, status = _memory_of(path.parent), None
    if memory:
        with contextlib.suppress(OSError):  # `read` says so.
            found = path.stat()
            status = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    if not (memory and status):
        return read()
    if afresh or path.name not in memory.files or memory.files[path.name][0] != status:
        memory.files[path.name] = status, read()
    value: _Value = memory.files[path.name][1]
    return value


def config(folder: Path) -> bytes | None:
    """The content of metadata.json, or None if that is not a file."""
    path = folder / CONFIG
    return recall(path, path.read_bytes) if path.is_file() else None


def _memory_of(folder: AnyPath) -> _Memory | None:
    memory = _memory.get()
    return memory if memory and memory.folder == os.path.realpath(folder) else None
