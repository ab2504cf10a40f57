"""Where the maps cannot place a shard: whether Megatron's own load would put its state right."""

import functools
from typing import Any

from ...disk.layout_map import ShardMap, bucket_keys


def has_moved(live: ShardMap, saved: ShardMap) -> bool:
    """A new name is no sign of that. Stock needs no names, and would load it."""
    boxes = {(run.bucket, run.start, run.key): run.box for run in saved.runs}
    return any(boxes.get((run.bucket, run.start, run.key), run.box) != run.box for run in live.runs)


def may_suit_stock(live: ShardMap, index: Any, is_lenient: bool) -> bool:
    """Without a map. Also where there are no buckets at all, for which there are better words."""
    tensors = index.state_dict_metadata
    sizes = {at[:2]: tensors[key].size.numel() for at, key in bucket_keys(tensors).items()}
    has_sizes = all(
        sizes.get((live.shard, bucket), count if is_lenient else None) == count
        for bucket, count in live.buckets.items()
    )
    return not sizes or (has_sizes and not _is_cut_otherwise(live, tensors))


def _is_cut_otherwise(live: ShardMap, tensors: dict[str, Any]) -> bool:
    """The weights show that, as when expert TP has taken the place of EP in buckets of one size."""

    @functools.cache
    def chunks_of(key: str) -> set[tuple[tuple[int, ...], ...]]:
        if tuple(getattr(tensors.get(key), "size", ())) != live.shapes[key]:
            return set()
        return {(tuple(each.offsets), tuple(each.sizes)) for each in tensors[key].chunks}

    # A single chunk says nothing, since a tool may have joined them.
    return any(
        len(chunks_of(run.key)) > 1 and run.box not in chunks_of(run.key) for run in live.runs
    )
