"""Loads an optimizer's settings without making it copy the state that it already has."""

import copy
from typing import Any

import torch

_STOCK = ("torch.", "transformer_engine.", "megatron.core.")


def load_without_copying(
    optimizer: Any, state: dict[int, Any], groups: list[dict[str, Any]]
) -> None:
    """If the optimizer has state, `state` is that very state, and only `groups` is new."""
    hybrid = hasattr(optimizer, "sub_optimizers")
    reallocates = hybrid or hasattr(optimizer, "set_scaled_state")  # Transformer Engine's Adam.
    if not reallocates or not any(optimizer.state.values()) or _is_customised(optimizer):
        optimizer.load_state_dict({"state": state, "param_groups": groups})
        return
    for live, saved in zip(optimizer.param_groups, groups, strict=True):
        params = live["params"]
        live.clear()
        live.update(copy.deepcopy(saved), params=params)
    if hybrid:
        for each in optimizer.sub_optimizers:
            for group in each.param_groups:
                group.pop("step", None)
        optimizer._sync_hdo_param_groups_to_sub_optimizers()
        with torch.no_grad():
            optimizer._sync_hdo_state_to_sub_optimizers()


def _is_customised(optimizer: Any) -> bool:
    """A framework's own `load_state_dict`, or its hooks, must run."""
    hooks = optimizer._optimizer_load_state_dict_pre_hooks | (
        optimizer._optimizer_load_state_dict_post_hooks
    )
    # Not `__module__`, which `functools.wraps` copies.
    homes = (
        getattr(each, "__globals__", {}) for each in (optimizer.load_state_dict, *hooks.values())
    )
    return not all(home.get("__name__", "").startswith(_STOCK) for home in homes)
