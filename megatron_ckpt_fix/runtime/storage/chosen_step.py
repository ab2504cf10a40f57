"""Finds the checkpoint that `ckpt_step` asks for, and one that the loops' own test overlooks.

Megatron-LM also asks while it parses its arguments, and has no local manager then.
Only that manager's search is a collective.
"""

import os
from typing import Any

from .. import kinds, log
from ..errors import CheckpointFixError, typed_like
from ..paths import TRACKER, AnyPath, storage_client
from .open_run import non_persistent_folders

_Context = dict[str, Any] | None  # The loops' `checkpointing_context`.


def step_or_tracked(
    step: int | None, load: AnyPath | None, iteration: int, release: bool
) -> tuple[int, bool]:
    """Megatron-LM takes step 0 for no step, and lets a tracker that says `release` overrule any.

    Scripts may rely on either, so the step wins only if it exists.
    """
    if step is not None and (step == 0 or release) and _holds(load, step):
        return step, False
    return iteration, release


def non_persistent_step(
    step: int | None, newest: int, load: AnyPath | None, options: Any, context: _Context, tell: bool
) -> int:
    """The non-persistent checkpoint to load, or -1. The loop itself would take the `newest`."""
    if step is None or step == newest:
        return newest
    if not _holds(load, step):
        if step == 0:
            if tell and _exists(load, TRACKER):
                text = f"ckpt_step 0 is ignored, since {load} holds no iteration 0"
                log.warn(text, kinds.SETTINGS)
            return newest
        if _holds(_global_folder(load, options), step):
            return step
        if newest > step:
            error = CheckpointFixError(
                f"ckpt_step asks for iteration {step}, which is neither in {load} nor a "
                f"non-persistent checkpoint that can be loaded. Choose another step, or leave the "
                f"option out to resume from the newest checkpoint (the newest non-persistent one "
                f"is iteration {newest})"
            )
            raise typed_like(error, FileNotFoundError)
    if manager := (context or {}).get("local_checkpoint_manager"):
        manager.latest_iteration = -1  # A cache, for which it would refuse to save earlier steps.
    if tell and newest > step:
        log.log_note(
            f"loading iteration {step}, as ckpt_step asks. Until this run has passed it, a launch "
            f"without that option may resume from the non-persistent iteration {newest}"
        )
    return -1


def folder_of_non_persistent(
    step: int | None, load: AnyPath | None, options: Any, context: _Context
) -> str | None:
    """Where the step is, if only a non-persistent checkpoint has it. "" stands for a local one."""
    if step is None or _holds(load, step):
        return None
    if manager := (context or {}).get("local_checkpoint_manager"):
        return "" if manager.find_latest() == step else None
    folder = _global_folder(load, options)
    return folder if _holds(folder, step) else None


def resumes_without_tracker(load: AnyPath | None, options: Any) -> bool:
    """Whether there is a checkpoint to resume from, even if the load folder has no tracker."""
    if not load:
        return False
    step, non_persistent = getattr(options, "ckpt_step", None), _global_folder(load, options)
    if step is not None and (_holds(load, step) or _holds(non_persistent, step)):
        return True
    # A step that is in neither folder may be one of the pretrained checkpoint.
    return not step and _exists(non_persistent, TRACKER)


def resumes_locally(load: AnyPath | None, options: Any, context: _Context) -> bool:
    """Likewise for a local checkpoint. Every rank must call it."""
    manager = (context or {}).get("local_checkpoint_manager")
    if not (load and manager) or _exists(load, TRACKER):
        return False
    latest = manager.find_latest()
    return bool(latest != -1 and latest == (getattr(options, "ckpt_step", None) or latest))


def _global_folder(load: AnyPath | None, options: Any) -> str | None:
    return next(iter(non_persistent_folders(load, options)), None)


def _holds(folder: AnyPath | None, step: int) -> bool:
    return _exists(folder, f"iter_{step:07d}")


def _exists(folder: AnyPath | None, name: str) -> bool:
    if not folder:
        return False
    client = storage_client()
    return bool((client.os if client else os).path.exists(os.path.join(folder, name)))
