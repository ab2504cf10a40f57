"""The loops' tracker file, and a load path that leads to no checkpoint."""

import os
import re
from pathlib import Path
from typing import Any

from .. import kinds, settings
from ..collectives import rank
from ..disk.presence import none_ever_finished
from ..disk.saves import saves_in
from ..disk.tracker import parse_tracker
from ..disk.unfinished import names_in_folder
from ..log import log_note, log_warning, warn
from ..paths import CONFIG, STAGING, TRACKER, AnyPath, is_local
from . import attempt
from .last_good import naming_alternative, refuse_unfinished, way_back

_LOADED_WITHOUT_TRACKER = {"non_persistent", "config.json"}  # The second is Hugging Face's.


def read_tracker(path: AnyPath, opened: Any) -> str:
    """An iteration or `release`, however an editor or a shell has stored it."""
    if not is_local(path):
        return str(opened.read().strip())
    with naming_alternative(Path(os.path.abspath(path)).parent, fix="tracker-misread"):
        return parse_tracker(Path(path))


def warn_of_fresh_start(load: AnyPath | None, save: AnyPath | None, step: int | None) -> None:
    """For a load path in which the loop has found no checkpoint."""
    if not load or not is_local(load):
        return
    folder, outcome = Path(load), "training starts from scratch, or from a pretrained checkpoint"
    names = names_in_folder(folder)
    iterations = [name for name in names if re.fullmatch(r"iter_\d+", name)]
    if (iterations and step) or _LOADED_WITHOUT_TRACKER.intersection(names):
        return
    if iterations:
        _warn_of_untracked(folder, iterations[-1], outcome)
    elif any(name.startswith(STAGING) for name in names) and CONFIG not in names:
        refuse_unfinished(folder)
    elif re.fullmatch(r"iter_\d+", folder.name) and names:
        warn(
            f"{load} is one iteration's folder and has no tracker, so {outcome}. Load its parent "
            "folder, and choose the iteration with ckpt_step",
            kinds.FRESH_START,
        )
    # A first launch loads from where it will save.
    elif not save or os.path.realpath(load) != os.path.realpath(save):
        state = "holds no checkpoint" if os.path.exists(folder) else "does not exist"
        warn(f"the load path {load} {state}, so {outcome}", kinds.FRESH_START)


def _warn_of_untracked(folder: Path, newest: str, outcome: str) -> None:
    problem = f"{folder} holds {newest} but no {TRACKER}, so {outcome}"
    if none_ever_finished(saves_in(folder)):
        # A requeued job is meant to go on from here, even in strict mode.
        tell = log_warning if settings.recovers() else warn
        tell(f"{problem}. That is a first save that did not finish", kinds.FRESH_START)
    elif not settings.recovers():
        advice = way_back(folder) if rank() == 0 else "Rank 0 names the checkpoint to go on from"
        warn(f"{problem}, and saves over the run. {advice}", kinds.FRESH_START)
    elif not attempt.current():  # Megatron-Bridge asks before its load begins.
        log_note(f"{problem}, unless a recovery follows")
