"""The checkpoint that the rerun state machine saves after a step's passes, before its update.

It stands for the start of that step. What cannot be put back is noted in the rerun state, under a
key that stock ignores.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from .. import kinds, log
from ..collectives import all_reduce_flags
from ..optimizer_view import buffers_moved_by_passes, delays_fp8_scaling

_KEY = "ckpt_fix_moved"
_IN_A_STEP = ("WILL_RERUN_FROM_CHECKPOINT", "RERUNNING_IN_PLACE")
_MOVED = {  # The keys are stored.
    "streams": "the model-parallel random streams",
    "buffers": "buffers such as the routers' expert bias",
    "scales": "the scales of FP8's delayed scaling",
    "loader": "the data loader's position",
}
_ADVICE = "For an exact resume, choose an earlier checkpoint with ckpt_step"


def rewind_for_save(
    machine: Any, rerun_state: Any, models: Any, iteration: int, batches: Any
) -> None:
    """Every rank calls it at every save, before the models' state is collected."""
    if machine.mode.name != "VALIDATE_RESULTS":
        return
    buffers = list(buffers_moved_by_passes(models).values())
    if machine.state.name not in _IN_A_STEP:
        # A save in the next step would overwrite this checkpoint, and must be no worse.
        machine.ckpt_fix_buffers = iteration, [(each, each.clone()) for each in buffers]
        return
    if machine.saved_state is None:  # The state was loaded, and no step has run since.
        return
    saved_at, copies = getattr(machine, "ckpt_fix_buffers", (None, []))
    machine.ckpt_fix_rewound = saved_at == iteration  # The guard reads it.
    for buffer, copy in copies if machine.ckpt_fix_rewound else ():
        buffer.copy_(copy)
    # The machine keeps such generators themselves, and not their state.
    streams = get_cuda_rng_tracker().get_states().values()
    moved = _on_any_rank(
        streams=any(isinstance(each, torch.Generator) for each in streams) and _draws(models),
        buffers=bool(buffers) and not machine.ckpt_fix_rewound,
        scales=delays_fp8_scaling(models),
        loader=not rerun_state and hasattr(getattr(batches, "iterable", None), "save_state"),
    )
    if rerun_state:
        rerun_state[_KEY] = moved
    if moved:  # Never an error, since the save is still of use.
        log.log_warning(_describe(moved), kinds.STATE)


def warn_of_mid_step(state: dict[str, Any], models: Any) -> None:
    """Every rank calls it, with the state that it resumes from."""
    saved = state.get("rerun_state_machine") or {}
    if getattr(saved.get("state"), "name", None) not in _IN_A_STEP:
        return
    moved = saved.get(_KEY)
    if moved is None:  # Stock wrote it.
        moved = _on_any_rank(
            streams=_draws(models),
            buffers=bool(buffers_moved_by_passes(models)),
            scales=delays_fp8_scaling(models),
        )
    if moved:
        accept = "accept this one with MEGATRON_CKPT_FIX_DISABLE=rerun-save-has-moved-on"
        log.warn(f"{_describe(moved)}; or {accept}", kinds.STATE)


def _describe(moved: list[str]) -> str:
    return (
        "the rerun state machine saved this checkpoint in the middle of a step, which had already "
        f"changed {' and '.join(_MOVED.get(name, name) for name in moved)}. {_ADVICE}"
    )


def _on_any_rank(**flags: bool) -> list[str]:
    counts = all_reduce_flags(*flags.values())
    return [name for name, count in zip(flags, counts, strict=True) if count]


def _draws(models: Any) -> bool:
    """Whether a pass may draw from the model-parallel streams."""
    if any(isinstance(m, torch.nn.Dropout) and m.p for model in models for m in model.modules()):
        return True
    options = "attention_dropout", "hidden_dropout", "moe_router_force_load_balancing"
    configs = (getattr(model, "config", None) for model in models)
    return any(getattr(config, name, None) for config in configs for name in options)
