"""What is fingerprinted of an optimizer, for the guard, the traces and plain PyTorch alike."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..components import FIRST_MOMENTS, MASTERS, OTHER_STATE, SECOND_MOMENTS
from ..optimizer_view import Slot, slots_of

_MOMENTS = {
    "exp_avg": FIRST_MOMENTS,
    "momentum_buffer": FIRST_MOMENTS,
    "exp_avg_sq": SECOND_MOMENTS,
}


class StateTensor(NamedTuple):
    component: str
    suffix: str  # Follows the parameter's name, where the component does not identify the tensor.
    tensor: torch.Tensor | None  # None stands for zeros, as moments are before the first update.


class ParameterState(NamedTuple):
    name: str
    optimizer: Any  # The optimizer that trains the parameter: Megatron's wrapper, or torch's own.
    slot: Slot

    def tensors(self) -> Iterator[StateTensor]:
        moments: dict[str, Any] = {FIRST_MOMENTS: None, SECOND_MOMENTS: None}
        yield StateTensor(MASTERS, "", self.slot.master)
        for kind, value in self.slot.state.items():
            if kind in _MOMENTS:
                moments[_MOMENTS[kind]] = value
            elif isinstance(value, torch.Tensor) and kind not in ("step", "master_param"):
                yield StateTensor(OTHER_STATE, f" {kind}", value)
        yield from (StateTensor(component, "", value) for component, value in moments.items())


def parameter_states(
    optimizers: Iterable[Any], names: Mapping[int, str], with_unnamed: bool = False
) -> Iterator[ParameterState]:
    """`names` maps a parameter's id to its name. Only `with_unnamed` are the others included."""
    slots = ((optimizer, slot) for optimizer in optimizers for slot in slots_of(optimizer))
    for number, (optimizer, slot) in enumerate(slots):
        if with_unnamed or id(slot.param) in names:
            yield ParameterState(names.get(id(slot.param), f"parameter {number}"), optimizer, slot)
