"""The saves in a folder, as far as their names and records tell."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..paths import ANCESTRY, CONFIG
from . import ancestry
from .ancestry import Record

# The names that a tracker's number stands for: the loops', and verl's.
_TRACKABLE = re.compile(r"(?:iter|global_step)_([0-9]{1,18})")
FindRecord = Callable[[Path], Record | None]


class Save(NamedTuple):
    folder: Path  # It may be damaged, or gone.
    iteration: int | None  # The number at the end of its name.
    record: Record | None
    written: float  # The record's time, or else the files', which a copy may have changed.


def saves_in(folder: Path, find_record: FindRecord = ancestry.read) -> list[Save]:
    """Those that a tracker can name."""
    paths = (folder / name for name in _names_in(folder) if is_trackable(name))
    return [save_at(path, find_record) for path in paths if not os.path.isfile(path)]


def saves_beside(checkpoint: Path) -> list[Save]:
    """For a loop with names of its own, such as `step_100` or `last`."""
    folders = (checkpoint.parent / name for name in _names_in(checkpoint.parent))
    return [
        save_at(folder)
        for folder in folders
        if any(os.path.exists(folder / name) for name in (CONFIG, ANCESTRY))
    ]


def save_at(folder: Path, find_record: FindRecord = ancestry.read) -> Save:
    record, number = find_record(folder), re.search(r"[0-9]{1,18}$", folder.name)
    return Save(
        folder, int(number[0]) if number else None, record, record.time if record else _time(folder)
    )


def is_trackable(name: str) -> bool:
    return bool(_TRACKABLE.fullmatch(name))


def folder_of(home: Path, iteration: int) -> Path:
    """What a tracker in `home` means by that number."""
    usual, verls = home / f"iter_{iteration:07}", home / f"global_step_{iteration}"
    return verls if os.path.isdir(verls) and not os.path.lexists(usual) else usual


def _names_in(folder: Path) -> list[str]:
    """A folder that cannot be listed must not pass for an empty one."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _time(folder: Path) -> float:
    for path in (folder / CONFIG, folder):
        with contextlib.suppress(OSError):
            return path.stat().st_mtime
    return 0.0
