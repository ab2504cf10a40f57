"""Makes an optimizer create its own state, by a step that changes nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def null_step(optimizer: Any) -> None:
    """For an optimizer that has never stepped. Afterwards its moments and counters are zero."""
    with _zero_gradients(optimizer), _zero_rates(optimizer):
        optimizer.step()
    for each in (optimizer, *getattr(optimizer, "sub_optimizers", ())):
        for holder in (*each.param_groups, *each.state.values()):
            if "step" in holder:
                holder["step"] *= 0


@contextlib.contextmanager
def _zero_gradients(optimizer: Any) -> Iterator[None]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    before = [(param.grad, getattr(param, "decoupled_grad", _MISSING)) for param in params]
    # All parameters of a kind share one buffer, largest first, to spare a copy of the model.
    zeros: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
    for param in sorted(params, key=torch.numel, reverse=True):
        if (kind := (param.dtype, param.device)) not in zeros:
            zeros[kind] = param.new_zeros(param.numel())
        param.grad = param.decoupled_grad = zeros[kind][: param.numel()].view_as(param)
    try:
        yield
    finally:
        for param, (grad, decoupled) in zip(params, before, strict=True):
            param.grad, param.decoupled_grad = grad, decoupled
            if decoupled is _MISSING:
                del param.decoupled_grad


@contextlib.contextmanager
def _zero_rates(optimizer: Any) -> Iterator[None]:
    before = [
        (group, {name: group[name] for name in ("lr", "weight_decay") if name in group})
        for group in optimizer.param_groups
    ]
    for group, rates in before:
        group.update({name: rate * 0 for name, rate in rates.items()})
    try:
        yield
    finally:
        for group, rates in before:
            group.update(rates)


_MISSING = object()
