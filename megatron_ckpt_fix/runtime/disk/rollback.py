"""Points a run's trackers at an earlier checkpoint, and renames damaged ones aside.

A kill between any two steps leaves a folder in which the same search finds the same checkpoint.
"""

import itertools
import os
import time
from collections.abc import Collection
from pathlib import Path

from ..paths import LATEST_TRAIN_STATE, TRACKER, TRAIN_STATE
from . import ancestry
from .durable import replacing, sync
from .permissions import is_read_only
from .run_folder import BOTH_TRACKERS, RunFolder
from .saves import Save

# A prefix, since the loops take every name that starts with `iter_` for a number.
SET_ASIDE = "set_aside."


def can_roll_back(run: RunFolder) -> bool:
    paths = (home / name for home in run.homes for name in ("", *BOTH_TRACKERS))
    return not any(map(is_read_only, paths))


def roll_back(run: RunFolder, target: Save, damaged: Collection[Path] = ()) -> dict[Path, Path]:
    """The target must have been verified. Gives the new name of each damaged folder."""
    home, last = target.folder.parent, run.last_recorded
    now = max(time.time(), last.written + 0.001 if last else 0.0)  # Machines' clocks differ.
    bad = sorted(map(run.save_at, damaged), key=lambda save: (save.iteration or 0, save.written))
    if bad:  # The head tells the way back once the newest and its record are out of sight.
        _make_head(run, bad[-1], now)
    renamed = {each.folder: _set_aside(each.folder) for each in bad if os.path.lexists(each.folder)}
    _make_head(run, target, now + 0.001)
    _point(home, target)
    earlier = [
        save
        for save in run.line_of(target)
        if save.folder not in damaged and (save.iteration or 0) < (target.iteration or 0)
    ]
    for other in (each for each in run.homes if each != home):
        if not loses_to(run, other, target, damaged):
            _point(other, next((s for s in earlier if s.folder.parent == other), None))
    return renamed


def _make_head(run: RunFolder, save: Save, now: float) -> None:
    record = run.record_of(save)._replace(time=now, name=save.folder.name)
    ancestry.write_head(save.folder.parent, record)


def loses_to(run: RunFolder, home: Path, target: Save, damaged: Collection[Path] = ()) -> bool:
    """Whether the trackers there can be read, and lose to the target's."""
    files = [home / name for name in BOTH_TRACKERS]
    named = [run.save_at(run.named[file]) for file in files if file in run.named]
    return not any(file in run.garbled for file in files) and all(
        save.folder not in damaged and (save.iteration or 0) < (target.iteration or 0)
        for save in named
    )


def _point(home: Path, save: Save | None) -> None:
    """The tracker that the loops prefer is changed last."""
    text, state = home / TRACKER, home / LATEST_TRAIN_STATE
    if save:
        with replacing(text) as temporary:
            Path(temporary).write_text("release" if save.iteration is None else str(save.iteration))
    elif os.path.lexists(text):
        _set_aside(text)
    if save and (save.folder / TRAIN_STATE).exists():
        content = (save.folder / TRAIN_STATE).read_bytes()
        with replacing(state) as temporary:
            Path(temporary).write_bytes(content)
    elif os.path.lexists(state):
        _set_aside(state)


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{SET_ASIDE}{number}.{path.name}") for number in itertools.count(1))
    free = next(name for name in names if not os.path.lexists(name))
    path.rename(free)
    sync(path.parent)
    return free
