"""Padding in the distributed optimizer's buckets."""

import itertools
from typing import Any

from ..errors import CheckpointFixError, way_to_stock


def padding_before(buffer: Any, param: Any) -> int:
    """How many elements pad the ends of the buckets ahead of this parameter's."""
    earlier = buffer.buckets[: buffer.param_index_map[param][2]]
    return sum(bucket.grad_data.numel() - bucket.numel_unpadded for bucket in earlier)


def refuse_shares_between_parameters(distributed: Any) -> None:
    """No rank would write such a share. Each data-parallel rank finds all of them."""
    ranks = distributed.data_parallel_group.size()
    for buffer in distributed.buffers:
        spans = sorted(buffer.param_index_map.values())
        for (_, end, index), (start, _, next_index) in itertools.pairwise(spans):
            bucket = buffer.buckets[index]
            share = bucket.grad_data.numel() // ranks
            next_share = end + (bucket.offset - end) % share
            if index == next_index and next_share + share <= start:
                raise CheckpointFixError(
                    f"gradient bucket {index} is so small that one of {ranks} data-parallel ranks "
                    "holds only the gap between two parameters, which dp_reshardable cannot "
                    "store. Use a larger bucket_size, or the fully_reshardable format. "
                    + way_to_stock("padding-only-shard")
                )


def with_empty_shares(distributed: Any, state: dict[Any, Any]) -> dict[Any, Any]:
    """Put back the buckets of which this rank holds only padding: a load drops empty lists."""
    state = dict(state)
    for index, by_dtype in enumerate(distributed.gbuf_ranges):
        for dtype, buckets in by_dtype.items():
            if not all(bucket["param_map"] for bucket in buckets):
                shares = filter(_holds_parameters, state.get(index, {}).get(dtype, ()))
                state[index] = {dtype: [next(shares) if b["param_map"] else [] for b in buckets]}
    return state


def _holds_parameters(share: list[dict[str, Any]]) -> bool:
    """A fork may have stored a filler for an empty share."""
    return not all(piece.get("padding") for piece in share)
