"""Finds the live model, optimizers and scheduler that a state dict belongs to."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch

from ..optimizer_view import parts_of, slots_of
from .fingerprints import is_readable

# In the order in which they were last seen. None of them is kept alive by this.
_seen: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_labels: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_labelled: Counter[str] = Counter()


def make_known(participant: object) -> None:
    """Megatron calls this with each module that it saves, each optimizer and each scheduler."""
    _seen.pop(id(participant), None)
    _seen[id(participant)] = participant


def label_of(models: list[torch.nn.Module]) -> str:
    """The model's class. A further one of that class in this process gets a number."""
    if not models:
        return ""
    model = models[0]
    while isinstance(getattr(model, "module", None), torch.nn.Module):  # Megatron's wrappers.
        model = model.get_submodule("module")
    if model not in _labels:
        name = type(model).__name__
        _labelled[name] += 1
        _labels[model] = name if _labelled[name] == 1 else f"{name} number {_labelled[name]}"
    return _labels[model]


def models_holding(tensors: Collection[int]) -> list[torch.nn.Module]:
    """The outermost modules that hold a parameter with one of these ids."""
    return [model for model in _outermost() if any(id(p) in tensors for p in model.parameters())]


def models_trained_with(state: Iterable[Any]) -> list[torch.nn.Module]:
    """The models of the optimizer that these tensors are the state of."""
    storages = set(map(_storage, state)) - {0}
    params: set[int] = set()
    for part in _optimizers():
        slots = slots_of(part)
        if any(_storage(each) in storages for slot in slots for each in slot.state.values()):
            params.update(id(slot.param) for slot in slots)
    return models_holding(params) if params else _last_described()


def optimizers_of(models: list[torch.nn.Module]) -> list[Any]:
    """If none trains these on this rank, one that trains nothing: it too takes every step."""
    unclaimed = {id(param) for model in models for param in model.parameters()}
    training, idle = [], []
    for part in reversed(_optimizers()):  # The newest replaces any that were dropped.
        params = {id(slot.param) for slot in slots_of(part)}
        if not params:
            idle.append(part)
        elif params & unclaimed:
            unclaimed -= params
            training.append(part)
    return _from_chains_start(training[::-1]) if training else _idle_for(models, idle[::-1])


def _from_chains_start(parts: list[Any]) -> list[Any]:
    """The experts' optimizer is built just after the dense one, which may have no parameters.

    That one still scales the loss, and every rank must compare before its collective in fp16.
    """
    first, known = parts[0], _optimizers()
    groups = getattr(first.optimizer, "param_groups", ())
    if not (groups and all(group.get("is_expert_parallel") for group in groups)):
        return parts
    before = known[: known.index(first)][-1:]
    return [each for each in before if each.config is first.config and not slots_of(each)] + parts


def _idle_for(models: list[torch.nn.Module], idle: list[Any]) -> list[Any]:
    """None where that is in doubt: with another model's, the ranks would compare out of step."""

    def is_built_for_these(part: Any) -> bool:
        chunks = getattr(part, "model_chunks", ())  # Only the distributed optimizer has them.
        return any(module in models for chunk in chunks for module in chunk.modules())

    is_one_chain = bool(idle) and _from_chains_start(idle[-1:]) == idle
    return list(filter(is_built_for_these, idle)) or (idle if is_one_chain else [])


def scheduler_of(parts: list[Any]) -> Any:
    for each in reversed(list(_seen.values())):
        if hasattr(each, "get_lr") and any(part in parts for part in parts_of(each.optimizer)):
            return each
    return None


def _last_described() -> list[torch.nn.Module]:
    """Some formats save copies of the state. A job describes the model just before, for them."""
    trained = {id(slot.param) for part in _optimizers() for slot in slots_of(part)}
    chunks: dict[int | None, torch.nn.Module] = {}
    for model in reversed(models_holding(trained)):
        if (stage := getattr(model, "vp_stage", None)) in chunks:
            break
        chunks[stage] = model
    return list(chunks.values())[::-1]


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr() if is_readable(tensor) else 0


def _optimizers() -> list[Any]:
    return [each for each in list(_seen.values()) if hasattr(each, "prepare_grads")]


def _outermost() -> list[torch.nn.Module]:
    models = []
    inner: set[int] = set()
    for module in list(_seen.values()):
        if isinstance(module, torch.nn.Module) and id(module) not in inner:
            inner.update(id(each) for each in module.modules() if each is not module)
            models.append(module)
    return [model for model in models if id(model) not in inner]
