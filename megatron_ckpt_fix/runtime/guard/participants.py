"""Finds the live model, optimizers and scheduler that a state dict belongs to."""

import weakref
from collections.abc import Collection
from typing import Any

import torch

from ..optimizer_view import parts_of, slots_of

# In the order in which they were first seen. None of them is kept alive by this.
_seen: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def make_known(participant: object) -> None:
    """Megatron calls this with each module that it saves, each optimizer and each scheduler."""
    _seen[id(participant)] = participant


def models_holding(tensors: Collection[int]) -> list[torch.nn.Module]:
    """The outermost modules that hold a parameter with one of these ids."""
    models = []
    inner: set[int] = set()
    for module in list(_seen.values()):
        if isinstance(module, torch.nn.Module) and id(module) not in inner:
            inner.update(id(each) for each in module.modules() if each is not module)
            models.append(module)
    outermost = (model for model in models if id(model) not in inner)
    return [model for model in outermost if any(id(p) in tensors for p in model.parameters())]


def optimizers_of(models: list[torch.nn.Module]) -> list[Any]:
    """If none trains these on this rank, those that train nothing: they too take every step."""
    unclaimed = {id(param) for model in models for param in model.parameters()}
    training, idle = [], []
    for part in reversed(list(_seen.values())):  # The newest replaces any that were dropped.
        if hasattr(part, "prepare_grads"):
            params = {id(slot.param) for slot in slots_of(part)}
            if not params:
                idle.append(part)
            elif params & unclaimed:
                unclaimed -= params
                training.append(part)
    return (training or idle)[::-1]


def scheduler_of(parts: list[Any]) -> Any:
    for each in reversed(list(_seen.values())):
        if hasattr(each, "get_lr") and any(part in parts for part in parts_of(each.optimizer)):
            return each
    return None
