"""Helpers for `HybridDeviceOptimizer`, which splits an update between host and device."""

from typing import Any

import torch

from ..errors import CheckpointFixError, way_to_stock
from .null_step import null_step


def device_step(hybrid: Any) -> int | None:
    """The counter of a fused device optimizer, which keeps it in its groups."""
    groups = hybrid.gpu_optimizer.param_groups if hybrid.gpu_optimizer else []
    return next((int(group["step"]) for group in groups if "step" in group), None)


def require_step(hybrid: Any) -> None:
    """After a load: Adam's bias correction cannot go on without its step."""
    is_adam = hybrid.gpu_optimizer is not None and "betas" in hybrid.defaults
    per_parameter = isinstance(hybrid.gpu_optimizer, torch.optim.Adam | torch.optim.AdamW)
    if is_adam and not per_parameter and device_step(hybrid) is None:
        raise CheckpointFixError(
            "the checkpoint has no optimizer step: Megatron up to 0.20.1 leaves it out when CPU "
            "offload is on with a fraction of 0. Set 'step' in each loaded parameter group to the "
            "number of updates made, or load the weights alone (--no-load-optim). "
            + way_to_stock("offload-device-step-frozen")
        )


def leave_step_to_device(hybrid: Any) -> None:
    """After a load, remove the copies of the step that nothing would advance."""
    for optimizer in (hybrid, *hybrid.cpu_optimizers):
        for group in optimizer.param_groups:
            group.pop("step", None)


def allocate_without_update(hybrid: Any) -> None:
    """Create the state, and leave the run at its start."""
    # The step copies each inner parameter over the model's, which may be loaded already.
    _refresh_inner_copies(hybrid)
    null_step(hybrid)


def refresh_offloaded_copies(distributed: Any) -> None:
    """Carry new model weights to the master shards, and from there to the sub-optimizers."""
    groups = distributed.shard_float16_groups, distributed.shard_fp32_from_float16_groups
    for shards, masters in zip(*groups, strict=True):
        for shard, master in zip(shards, masters, strict=True):
            if shard is not None and master is not None:
                master.data.copy_(shard)
    _refresh_inner_copies(distributed.optimizer)
    distributed.optimizer.update_fp32_param_by_new_param()  # A framework may have extended it.


def _refresh_inner_copies(hybrid: Any) -> None:
    for param, inner in hybrid.param_to_inner_param.items():
        inner.data.copy_(param.data)
