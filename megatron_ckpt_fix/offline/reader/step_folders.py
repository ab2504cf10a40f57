"""Finds the checkpoints that a framework keeps below a step's folder, by their files alone."""

import os
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from ...runtime.disk.unfinished import names_in_folder, was_begun
from ...runtime.errors import CheckpointFixError, Damaged
from ...runtime.paths import CONFIG, INDEX, LATEST_TRAIN_STATE, TRACKER, is_local
from ...runtime.wording import some_of
from .. import limits
from . import verl
from .locate import (
    Location,
    OtherFormat,
    is_iteration,
    locate,
    require_torch_dist,
    tracked_names,
)

_DEPTH = 4  # As from a run's folder to verl's global_step_N/actor/model/dist_ckpt.
_MOST_FOLDERS = 10_000


class Found(NamedTuple):
    path: str
    checkpoints: list[str]  # Each is a path for `locate`, and may well be damaged.
    missing: dict[str, str]  # By path, what shows that a checkpoint should be there.
    notes: list[str]


def search(given: str) -> Found | None:
    """None if `given` stands for one checkpoint, or for none: `locate` deals with those."""
    if not (is_local(given) and os.path.isdir(given)):
        return None
    top = Path(os.path.realpath(given))
    # A loop would start afresh from iterations without a tracker, so those must not pass.
    is_single = (top / CONFIG).exists() or any(map(is_iteration, names_in_folder(top)))
    if (is_single or _is_checkpoint(top)) and not _tracked_step(top):
        return None
    found = Found(str(top), [], {}, [])
    waiting, seen = deque([(top, 0)]), {top}
    while waiting:
        folder, depth = waiting.popleft()
        for child in _visit(folder, found):
            if depth < _DEPTH and child.resolve() not in seen:
                seen.add(child.resolve())
                waiting.append((child, depth + 1))
        if len(seen) > _MOST_FOLDERS:
            raise limits.PastLimit(f"{given} holds too many folders to search: give a step's")
    found.checkpoints.sort(key=_in_numeric_order)
    return found if found.checkpoints or found.missing else None


def locate_one(given: str) -> Location:
    """For the commands that work on a single checkpoint."""
    if (found := search(given)) and found.checkpoints:
        choices = some_of(found.checkpoints, in_order=True)
        raise CheckpointFixError(f"{given} is not a checkpoint. Give a folder in it: {choices}")
    return locate(given)


def _visit(folder: Path, found: Found) -> list[Path]:
    """Adds what this folder is to `found`, and gives the folders to go on with."""
    if not os.access(folder, os.R_OK | os.X_OK):
        found.notes.append(f"{folder} was not searched: permission denied.")
        return []
    if step := _tracked_step(folder):
        return [step]
    if other := _other_format(folder):
        found.notes.append(f"{other}, and was not read.")
    if _is_checkpoint(folder):
        found.checkpoints.extend([] if other else [str(folder)])
        return []
    found.missing.update({} if other else verl.missing_parts(folder))
    children = sorted(p for p in folder.iterdir() if p.name[0] != "." and os.path.isdir(p))
    for child in (each for each in children if is_iteration(each.name)):
        found.notes.append(f"No tracker names {child}, so its save may not have finished.")
        if not names_in_folder(child):
            found.missing[str(child)] = f"{child} is empty"
    return [child for child in children if not child.name.startswith("mp_rank_")]


def _is_checkpoint(folder: Path) -> bool:
    """Or a parent with a tracker, or what is left of either."""
    if any(os.path.lexists(folder / name) for name in (TRACKER, LATEST_TRAIN_STATE)):
        return True
    if was_begun(folder):
        return True
    config = folder / CONFIG  # Datasets, too, have files of this name.
    return os.path.lexists(config) and (
        (folder / INDEX).exists() or is_iteration(folder.name) or _names_a_backend(config)
    )


def _names_a_backend(config: Path) -> bool:
    if not config.is_file() or config.stat().st_size > limits.TEXT_BYTES:
        return False
    return b"sharded_backend" in config.read_bytes()


def _other_format(folder: Path) -> str:
    try:
        require_torch_dist(locate(str(folder)).folder)
    except OtherFormat as error:
        return error.description
    except CheckpointFixError:  # Damage is for the command to report.
        pass
    return ""


def _tracked_step(folder: Path) -> Path | None:
    """verl writes Megatron's tracker, but calls the folder `global_step_N`."""
    try:
        names = [] if (folder / CONFIG).exists() else list(tracked_names(folder).values())
    except Damaged:
        return None
    if not names or names[0] == "release" or (folder / names[0]).exists():
        return None
    step = folder / f"global_step_{int(names[0].removeprefix('iter_'))}"
    return step if step.is_dir() else None


def _in_numeric_order(path: str) -> list[object]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path))]
