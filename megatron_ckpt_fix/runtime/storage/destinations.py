"""Finds the stored chunks that can be read straight into the tensors that asked for them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.planner import LoadItemType

from ..host_view import host_view

SMALLEST = 1 << 20  # Below this, the further reads cost more than the copy that they spare.
# Gives a read item's target if that is on the host, and has no effect on the load.
Peek = Callable[[Any], torch.Tensor | None]


def find_destinations(
    index: Any, places: Mapping[Any, Any], wanted: Mapping[Any, list[Any]], peek: Peek
) -> dict[Any, memoryview]:
    """For each large chunk that is all of one target, and shares no memory with another's."""
    if all(place.length < SMALLEST for place in places.values()):
        return {}
    targets = [
        (key, target)
        for key, requests in wanted.items()
        for request in requests
        if request.type != LoadItemType.BYTE_IO
        and (target := peek(request)) is not None
        and type(target) is torch.Tensor
        and target.is_cpu
        and target.numel()
    ]
    found = {}
    for key, target in _apart(targets):
        entry = index.state_dict_metadata[key.fqn]
        is_whole = len(wanted[key]) == 1 and target.shape == entry.chunks[key.index].sizes
        is_alike = is_plain(target) and target.dtype == entry.properties.dtype
        if is_whole and is_alike and target.nbytes >= SMALLEST:
            found[key] = host_view(bytes_of(target)).data
    return found


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is simply its values, in order."""
    is_on_host = type(tensor) is torch.Tensor and tensor.is_cpu
    return is_on_host and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(plain: torch.Tensor) -> torch.Tensor:
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _apart(targets: list[tuple[Any, torch.Tensor]]) -> list[tuple[Any, torch.Tensor]]:
    """Tied weights share their memory, and threads that wrote it at once would mix them."""
    targets = sorted(targets, key=lambda each: each[1].data_ptr())
    starts = [*(target.data_ptr() for _, target in targets), math.inf]
    found, reached = [], 0
    for n, (key, target) in enumerate(targets):
        axes = zip(target.shape, target.stride(), strict=True)
        last = sum((length - 1) * stride for length, stride in axes)
        end = target.data_ptr() + (last + 1) * target.element_size()
        if reached <= starts[n] and end <= starts[n + 1]:
            found.append((key, target))
        reached = max(reached, end)
    return found
