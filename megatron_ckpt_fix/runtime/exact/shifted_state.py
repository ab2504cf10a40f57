"""Recognises `fully_reshardable` checkpoints whose optimizer state was cut at wrong offsets."""

from collections.abc import Iterator
from typing import Any

import torch

from ..collectives import all_gather_nonempty
from ..errors import CheckpointFixError, way_to_stock
from .absences import NEW_OPTIMIZER

_MASTER = "optimizer.state.param."


def refuse_shifted_state(
    template: Any, loaded: Any, path: object, together: bool, group: Any = None
) -> None:
    """The faulty save fills the end of its last master weight with zeros.

    `together` says that all ranks of `group` are making this call, and so can agree.
    """
    pieces = {
        (piece.key, piece.global_offset): tensor for piece, tensor in _pairs(template, loaded)
    }
    damaged = []
    for (key, offset), master in pieces.items():
        weight = pieces.get((key.partition(_MASTER)[2], offset))
        if weight is not None and _lost_its_end(master, weight):
            damaged.append(key)
    if all_gather_nonempty(bool(damaged), group) if together else damaged:
        raise CheckpointFixError(
            f"{path}: {damaged[0] if damaged else 'a master weight on another rank'} ends in "
            "zeros where the model's weight does not. Megatron up to 0.19.2 saves "
            "fully_reshardable optimizer state shifted when buckets are padded, and part of it "
            f"is lost. The model's weights are whole. {NEW_OPTIMIZER}. "
            + way_to_stock("fully-reshardable-shifted-state")
        )


def _lost_its_end(master: torch.Tensor, weight: torch.Tensor) -> bool:
    if not master.numel() or master.shape != weight.shape:
        return False
    last = (-1,) * master.dim()
    # Whole numbers are Transformer Engine's int16 remainders, which may well be zero.
    return bool(master[last] == 0 and weight[last] != 0 and (master != master.round()).any())


def _pairs(template: Any, loaded: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    # To reshard a flattened tensor, Megatron splits its entry in the template alone.
    if isinstance(template, dict) and isinstance(loaded, dict):
        for key in template.keys() & loaded.keys():
            yield from _pairs(template[key], loaded[key])
    elif isinstance(template, list) and isinstance(loaded, list):
        for part, result in zip(template, loaded, strict=False):  # A lenient load skips some.
            yield from _pairs(part, result)
    elif isinstance(loaded, torch.Tensor) and hasattr(template, "local_shape"):
        yield template, loaded
