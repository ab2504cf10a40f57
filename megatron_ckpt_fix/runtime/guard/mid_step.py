"""A save in the middle of a step may be restored to the bit, and still not be that step's start."""

import sys

import torch

from .. import components
from ..optimizer_view import buffers_moved_by_passes, delays_fp8_scaling
from .snapshot import Snapshot

_REWOUND = ("WILL_RERUN_FROM_CHECKPOINT", "RERUNNING_IN_PLACE")  # The states in which it saves.
_FLAW = "{} had already changed in the step in whose middle they were saved"


def note_mid_step(snapshot: Snapshot, models: list[torch.nn.Module]) -> None:
    """Adds what the rerun state machine has not put back. Its getters would create one."""
    module = sys.modules.get("megatron.core.rerun_state_machine")
    machine = getattr(module, "_GLOBAL_RERUN_STATE_MACHINE", None)
    if machine is None or machine.state.name not in _REWOUND or not machine.saved_state:
        return
    module = sys.modules.get("megatron.core.tensor_parallel.random")
    live = getattr(getattr(module, "_CUDA_RNG_STATE_TRACKER", None), "states_", {})
    other = machine.saved_state["other_state"]
    kept = other.get("rng_tracker_states") if isinstance(other, dict) else None
    # What the machine shares with the tracker has moved on with it.
    snapshot.drawn = {
        name
        for name, state in live.items()
        if kept is None or kept is live or isinstance(state, torch.Generator)
    }
    if not getattr(machine, "ckpt_fix_rewound", False):
        for name in buffers_moved_by_passes(models):
            snapshot.add_flaw(_FLAW.format(components.BUFFERS), name)
    if delays_fp8_scaling(models):
        snapshot.add_flaw(_FLAW.format("the scales of FP8"), "_extra_state")
