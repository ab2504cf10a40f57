"""Takes off the loops' list of old checkpoints whatever a resume may need. It never adds to it."""

import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import kinds, log
from ..disk.tracker import parse_tracker
from ..paths import LATEST_TRAIN_STATE, TRACKER, is_local, storage_client

_Folder = Any  # A `Path`, or multi-storage-client's.

_begun: list[int] = []  # The iteration of each save of this process, in order.


def note_save(iteration: int) -> None:
    _begun.append(iteration)


def numbered(found: Iterable[_Folder]) -> list[_Folder]:
    """A name such as `iter_0000003.bak` is no checkpoint, and the loops would die on it."""
    return [folder for folder in found if re.fullmatch(r"iter_[0-9]+", folder.name)]


def removable(listed: list[_Folder], found: list[_Folder], root: _Folder, k: int) -> list[_Folder]:
    """Those of the `listed` that may go. The loop has `found` these, and means to keep `k`."""
    if not listed:
        return listed
    try:
        tracked = _tracked(root)
    except Exception as error:  # torch.load has no one kind of error. The save itself is good.
        log.log_warning(
            f"no old checkpoint is removed from {root}, since a tracker there cannot be read: "
            f"{error}",
            kinds.STORAGE,
        )
        return []
    steps = tracked | _in_flight(tracked) | _newest(found, root, tracked, k)
    # By number, so that a data loader's folder stays with its checkpoint.
    needed = [each for each in found if _number(each) in steps or _is_of_others(each, root)]
    places = [_real(each) for each in (*needed, root / "release")]
    return [
        each
        for each in listed
        if not _is_link(each) and not any(_overlap(_real(each), place) for place in places)
    ]


def _tracked(folder: _Folder) -> set[int]:
    """After a kill or an edit the two trackers differ, and releases read different ones."""
    steps = set()
    if (text := folder / TRACKER).exists():
        content = parse_tracker(Path(str(text))) if is_local(text) else _read(text).decode().strip()
        steps |= set() if content == "release" else {int(content)}
    if (state := folder / LATEST_TRAIN_STATE).exists():
        steps.add(int(torch.load(io.BytesIO(_read(state)), "cpu", weights_only=True)["step"]))
    return steps


def _read(file: _Folder) -> bytes:
    client = storage_client()
    with (client.open if client else open)(str(file), "rb") as opened:
        return bytes(opened.read())


def _in_flight(tracked: set[int]) -> set[int]:
    """Saves end in the order in which they began, so a tracker has yet to name these."""
    ended = [position for position, step in enumerate(_begun, 1) if step in tracked]
    return set(_begun[max(ended, default=0) :])


def _newest(found: list[_Folder], root: _Folder, tracked: set[int], k: int) -> set[int]:
    """Neither nested folders count, nor those that a rollback has left ahead of this run."""
    now = _begun[-1] if _begun else max(tracked, default=float("inf"))
    own = (_number(each) for each in found if each.parent == root)
    return set(sorted((step for step in own if step <= now), reverse=True)[: max(k, 0)])


def _is_of_others(folder: _Folder, root: _Folder) -> bool:
    """A nested folder with a tracker has its own retention, as `non_persistent` does."""
    parent = folder.parent
    return parent != root and any(
        (parent / name).exists() for name in (TRACKER, LATEST_TRAIN_STATE)
    )


def _number(folder: _Folder) -> int:
    return int(folder.name.removeprefix("iter_"))


def _is_link(folder: _Folder) -> bool:
    return is_local(folder) and os.path.islink(str(folder))


def _real(folder: _Folder) -> str:
    return os.path.join(os.path.realpath(str(folder)) if is_local(folder) else str(folder), "")


def _overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)
