"""Tells a run that has not saved yet from one that has lost its trackers."""

import os
import re

from ...runtime.disk.presence import none_ever_finished
from ...runtime.disk.run_folder import RunFolder
from ...runtime.disk.saves import Save
from ...runtime.errors import CheckpointFixError
from ...runtime.paths import CONFIG
from ..reader.files import absent_loop_files
from ..reader.locate import Location
from ..reader.step_folders import search
from ..workers import Team
from .folder import VERLS_LOADER, is_step_folder
from .health import DAMAGED, WHOLE, health_of, lacks_both_loop_files

_SKYRLS_TRACKER = "latest_ckpt_global_step.txt"


def is_first_launch(run: RunFolder) -> bool:
    """There is no tracker, and at most a first save that was cut off."""
    if run.named or run.garbled:
        return False
    if none_ever_finished(run.saves):
        return True
    return len(run.saves) == 1 and not run.heads and _was_cut_off(run.saves[0])


def foreign_layout(run: RunFolder) -> str:
    """Why Megatron's trackers do not decide where this folder's job resumes, if they do not."""
    if (run.root / _SKYRLS_TRACKER).exists():
        return f"SkyRL chooses the checkpoint in {run.root} by {_SKYRLS_TRACKER}"
    if run.saves or run.named or run.garbled or not (found := search(str(run.root))):
        return ""
    paths = [*found.checkpoints, *found.missing]
    tops = [os.path.relpath(path, run.root).split("/")[0] for path in paths]
    if step := next((name for name in tops if re.search("[0-9]$", name)), None):
        return f"{run.root} holds folders such as {step}, which no tracker of Megatron's can name"
    raise CheckpointFixError(
        f"{run.root} is not a run's folder, though there are checkpoints below it, as in "
        f"{paths[0]}. Give the folder that the job saves to"
    )


def _was_cut_off(save: Save) -> bool:
    """What is written last is missing."""
    folder = save.folder
    if is_step_folder(folder):
        return folder.is_dir() and not (folder / VERLS_LOADER).exists()
    if save.record:
        return False
    state = health_of(save, Team(), quick=True).state
    if not (folder / CONFIG).exists() or absent_loop_files(Location(folder)):
        return state == DAMAGED
    return state == WHOLE and lacks_both_loop_files(folder)
