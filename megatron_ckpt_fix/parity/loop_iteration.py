"""The iteration of Megatron-LM's or Megatron-Bridge's loop, if one of them is the caller."""

import sys

from ..runtime.guard.loop_progress import loop_progress


def completed_iterations() -> int | None:
    """A trace must also work with the guard off, and then only the loop's frame has the number."""
    if progress := loop_progress():
        return progress.iteration
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code.co_name == "train":
            module, names = frame.f_globals.get("__name__", ""), frame.f_locals
            if module.startswith("megatron.training.") and "iteration" in names:
                return int(names["iteration"])
            if module.startswith("megatron.bridge.training.") and "global_state" in names:
                return int(names["global_state"].train_state.step)
        frame = frame.f_back
    return None
