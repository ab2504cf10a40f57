"""Removes checkpoints so that neither a kill nor a running job is left with half of one."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ...runtime.disk.durable import sync
from ...runtime.paths import ANCESTRY, CONFIG, TEMPORARY

_PRUNED = f"{TEMPORARY}pruned-"  # No loop takes such a name for an iteration.
# Takes where each folder is now, by its own path. Gives the reason for each that must stay.
Objections = Callable[[Mapping[Path, Path]], dict[Path, str]]


def is_half_removed(path: Path) -> bool:
    is_ours = re.fullmatch(re.escape(_PRUNED) + r"[0-9a-f]{8}\..+", path.name)
    return bool(is_ours) and path.is_dir() and not path.is_symlink()


def withdraw(
    folders: Iterable[Path], objections: Objections
) -> tuple[dict[Path, Path], dict[Path, str]]:
    """Renames them out of sight. Gives the new paths, and the objections to the others.

    There is no lock to take. So it asks again once no job can reach them, and undoes the rest.
    """
    places = {folder: folder for folder in folders}
    spared = objections(places) if places else {}
    hidden: dict[Path, Path] = {}
    try:
        for folder in (each for each in places if each not in spared):
            hidden[folder] = folder.with_name(f"{_PRUNED}{os.urandom(4).hex()}.{folder.name}")
            folder.rename(hidden[folder])
        for home in {folder.parent for folder in hidden}:
            sync(home)
        spared |= objections(hidden) if hidden else {}
    except BaseException:
        _put_back(hidden)
        raise
    _put_back({folder: hidden.pop(folder) for folder in list(hidden) if folder in spared})
    return hidden, spared


def delete(hidden: Path) -> None:
    for name in (CONFIG, ANCESTRY):  # First, since these make a folder of any name a save.
        if not (hidden / name).is_dir():
            (hidden / name).unlink(missing_ok=True)
    shutil.rmtree(hidden)  # It removes a link, and never follows one.


def _put_back(hidden: Mapping[Path, Path]) -> None:
    for folder, place in hidden.items():
        # If a job has made the folder anew, that one is its save.
        if place.exists() and not os.path.lexists(folder):
            place.rename(folder)
            sync(folder.parent)
