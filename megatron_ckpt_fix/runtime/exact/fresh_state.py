"""Optimizer state for a run that has not stepped yet: it must be saved and loaded like any."""

import inspect
from typing import Any

import torch

from .native_adam import allocate_native_adam_state
from .null_step import null_step
from .offload import allocate_without_update


def allocate_state(wrapper: Any) -> None:
    """Give a Megatron optimizer the state that its first step would start from."""
    inner = wrapper.optimizer
    if inner is None or any(inner.state.values()):
        return
    if getattr(getattr(wrapper, "ddp_config", None), "use_custom_fsdp", False):
        return  # The FSDP of 0.13.1 creates the state itself, with a step.
    if hasattr(inner, "sub_optimizers"):
        allocate_without_update(inner)
    elif isinstance(inner, torch.optim.Adam | torch.optim.AdamW):
        allocate_native_adam_state(inner)
    elif wrapper.config.use_precision_aware_optimizer:
        null_step(inner)
    elif hasattr(inner, "adam_w_mode"):
        _allocate_fused_moments(inner)
    elif wrapper.init_state_fn is None:
        allocate_momentum(inner, wrapper.config)
    elif len(inspect.signature(wrapper.init_state_fn).parameters) > 1:  # Not the idle default.
        wrapper.init_state_fn(inner, wrapper.config)


def _allocate_fused_moments(fused: Any) -> None:
    """Transformer Engine and Apex keep them in fp32. Megatron's initialiser copies the dtype."""
    for param in (param for group in fused.param_groups for param in group["params"]):
        for name in ("exp_avg", "exp_avg_sq"):
            fused.state[param][name] = torch.zeros_like(param.data, dtype=torch.float32)


def allocate_momentum(sgd: Any, config: object) -> None:
    """The state initialiser that Megatron lacks for SGD, offloaded or not."""
    if hasattr(sgd, "sub_optimizers"):
        if not any(sgd.state.values()):
            allocate_without_update(sgd)
        return
    for group in sgd.param_groups:
        # The fused classes keep a buffer even without momentum.
        if "momentum" in group and (group["momentum"] or not isinstance(sgd, torch.optim.SGD)):
            for param in group["params"]:
                if "momentum_buffer" not in sgd.state[param]:
                    sgd.state[param]["momentum_buffer"] = torch.zeros_like(param)


def reload_fused_masters(fused: Any) -> None:
    """Transformer Engine's Adam reads the model's weights only when it creates its state."""
    for param, state in fused.state.items():
        if "master_param" not in state:
            continue
        if state["master_param"].dtype == torch.int16:
            state["master_param"].zero_()
        else:
            fused.set_scaled_state(param, "master_param", param.detach().float().clone())
