"""A rank's own part of a tensor, which for a plain tensor is all of it."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from ..runtime.disk.crc import crc32
from ..runtime.guard.fingerprints import Box
from ..runtime.host_view import host_view


def local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def box_of(tensor: torch.Tensor) -> Box:
    if not isinstance(tensor, DTensor):
        return Box.all_of(tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return Box(tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call it."""
    part: Any = tensor.detach()
    if isinstance(tensor, DTensor):  # With CPU offload it is not where its collective runs.
        part = part.to(tensor.device_mesh.device_type).full_tensor()
    return cast(torch.Tensor, part)


def allocate_like(param: torch.Tensor, dtype: torch.dtype, zeros: bool) -> torch.Tensor:
    part = (torch.zeros_like if zeros else torch.empty_like)(local(param), dtype=dtype)
    if not isinstance(param, DTensor):
        return part
    layout = param.device_mesh, param.placements
    tensor = DTensor.from_local(part, *layout, shape=param.shape, stride=param.stride())
    return tensor.cpu() if part.is_cpu and not tensor.is_cpu else tensor  # With CPU offload.


def fill(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies this rank's part of a whole tensor. What lies beyond the source's end stays."""
    part = source[_spans(*box_of(target)[1:])]
    local(target)[_spans([0] * part.ndim, part.shape)].copy_(part)


def window(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return local(tensor)[_spans(offsets, sizes)]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def checksum(tensor: torch.Tensor) -> int:
    return crc32(host_view(as_bytes(tensor)).data)


def _spans(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
