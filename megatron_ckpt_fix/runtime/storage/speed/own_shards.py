"""torch's sharded tensor from one rank's shards, without a placeholder for each of the others."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import api as tensor_api
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed._shard.sharded_tensor.metadata import ShardedTensorMetadata
from torch.distributed._shard.sharding_spec import _internals
from torch.distributed._shard.sharding_spec import api as spec_api

from .torch_code import are_of


def of_own_shards(shards: list[Any], described: Any, rank: int) -> Any:
    """None unless torch's checks would surely pass. `described` is one of Megatron's shards."""
    if not (
        _checks_are_torchs()
        and described.flattened_range is None
        and rank == dist.get_rank()
        and _are_cells_of_grid(shards, described.axis_fragmentations, described.global_shape)
        and len({_properties(shard.tensor) for shard in shards}) == 1
    ):
        return None
    first = shards[0].tensor
    if first.layout is not torch.strided or not all(s.tensor.is_contiguous() for s in shards):
        return None
    tensor: Any = _OwnShards.__new__(
        _OwnShards,
        _OwnSpec([shard.metadata for shard in shards]),
        torch.Size(described.global_shape),
        dtype=first.dtype,
        layout=first.layout,
        pin_memory=first.is_pinned(),
        requires_grad=first.requires_grad,
    )
    tensor._local_shards = shards
    tensor._by_offset = {tuple(shard.metadata.shard_offsets): shard for shard in shards}
    tensor._prepare_init()
    return tensor


class _OwnShards(ShardedTensor):
    def __get_tensor_shard__(self, index: Any) -> Any:
        """torch would search the shards one by one, on every rank but the first."""
        shard = vars(self)["_by_offset"].get(index.offset)
        if shard is None:
            raise ValueError(f"{index.fqn} has no shard at {index.offset} on this rank")
        return shard.tensor


@dataclass
class _OwnSpec(spec_api.ShardingSpec):
    shards: list[Any]

    def build_metadata(self, tensor_sizes: torch.Size, tensor_properties: Any) -> Any:
        return ShardedTensorMetadata(self.shards, tensor_sizes, tensor_properties)

    def shard(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("only this rank's shards are known")


def _checks_are_torchs() -> bool:
    """slime and ms-swift replace them."""
    overlap_checks = (
        vars(api).get("validate_non_overlapping_shards_metadata") for api in (tensor_api, spec_api)
    )
    return (
        are_of(tensor_api, ShardedTensor._init_from_local_shards_and_global_metadata)
        and are_of(spec_api, spec_api.EnumerableShardingSpec.__post_init__)
        and are_of(_internals, *overlap_checks, vars(tensor_api).get("check_tensor"))
    )


def _are_cells_of_grid(shards: list[Any], counts: Any, whole: tuple[int, ...]) -> bool:
    """Each is another cell, and the cells fill the whole tensor."""
    cell = shards[0].metadata.shard_sizes
    if not (counts and len(counts) == len(cell) == len(whole) and min(*cell, *counts) > 0):
        return False
    offsets = {tuple(shard.metadata.shard_offsets) for shard in shards}
    axes = zip(zip(*offsets, strict=True), cell, counts, whole, strict=True)
    return (
        len(offsets) == len(shards)
        and all(shard.metadata.shard_sizes == cell for shard in shards)
        and (dist.get_world_size() > 1 or len(shards) == math.prod(counts))
        and all(
            size * count == length and all(start in range(0, length, size) for start in {*starts})
            for starts, size, count, length in axes
        )
    )


def _properties(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.layout, tensor.requires_grad, tensor.is_pinned()
