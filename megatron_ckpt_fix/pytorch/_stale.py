"""Finds the entries of a cached state dict that training no longer updates."""

from collections.abc import Mapping
from typing import Any

import torch

from ..runtime.collectives import all_gather_nonempty
from ._names import renaming, unwrapped_name
from ._shards import local


def stale_keys(state_dict: Mapping[str, Any], model: torch.nn.Module) -> list[str]:
    """The keys whose tensors, on any rank, no longer share their memory with the model's.

    Every rank must call it. Entries that are no tensors are not judged.
    """
    live = {unwrapped_name(model, key): value for key, value in model.state_dict().items()}
    names = renaming(state_dict, live)
    stale = {
        key
        for key, value in state_dict.items()
        if isinstance(value, torch.Tensor) and _place(value) != _place(live.get(names[key]))
    }
    anywhere = set().union(*all_gather_nonempty(stale))
    return [key for key in state_dict if key in anywhere]


def _place(value: Any) -> tuple[object, ...] | None:
    if not isinstance(value, torch.Tensor):
        return None
    part = local(value)
    return part.device, part.dtype, part.shape, part.data_ptr() if part.numel() else 0
