"""A run's folder as a job sees it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..disk.checked_files import open_file
from ..disk.run_folder import BOTH_TRACKERS, RunFolder
from ..disk.torch_zip import whole_archive
from ..errors import Damaged
from ..paths import NON_PERSISTENT, AnyPath
from .safe_pickle.unpickling import load_archive

# For each run that a loop has loaded from, its folders of non-persistent checkpoints, and the
# trackers that the loop reads.
_of_loops: dict[Path, tuple[list[Path], Sequence[str]]] = {}


def note_run(root: Path, non_persistent: Sequence[Path], read_by_loop: Sequence[str]) -> None:
    _of_loops[root] = list(non_persistent), read_by_loop


def open_run(home: Path) -> RunFolder:
    """The run to which this folder of iterations belongs."""
    root = root_of(home)
    return RunFolder(root, read_step, *_of_loops.get(root, (None, BOTH_TRACKERS)))


def root_of(home: Path) -> Path:
    usual = home.parent if home.name == NON_PERSISTENT else home
    return next((root for root, (others, _) in _of_loops.items() if home in others), usual)


def other_home_of(home: Path) -> Path | None:
    """For a run whose non-persistent checkpoints are not in the usual folder."""
    root = root_of(home)
    others = _of_loops[root][0] if root in _of_loops else []
    if len(others) != 1 or others[0] == real(root / NON_PERSISTENT):
        return None
    return others[0] if home == root else root


def non_persistent_folders(load: AnyPath | None, options: Any) -> list[str]:
    """`options` are Megatron-LM's arguments, or either loop's checkpoint settings."""
    if getattr(options, "non_persistent_ckpt_type", None) != "global":
        return []
    if chosen := getattr(options, "non_persistent_global_ckpt_dir", None):
        return [chosen]
    return [os.path.join(load, NON_PERSISTENT)] if load else []


def real(folder: AnyPath) -> Path:
    return Path(os.path.realpath(folder))


def read_step(train_state: Path) -> int | str:
    with open_file(train_state) as file:
        state = load_archive(whole_archive(file), placeholders=False)
    if not (isinstance(state, dict) and "step" in state):
        raise Damaged(f"{train_state} is damaged: it holds no step")
    return "release" if state.get("release") else int(state["step"])
