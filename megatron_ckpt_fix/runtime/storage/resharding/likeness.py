"""Where the maps cannot place a shard: whether Megatron's own load would put its state right."""

import functools
from typing import Any

from ...disk.layout_map import Run, ShardMap, Unplaced, bucket_keys


def has_moved(live: ShardMap, saved: ShardMap, index: Any) -> bool:
    """A name that the checkpoint does not know is no sign of that: stock needs no names."""
    if live.parallel != saved.parallel:
        return True
    places = {run.place for run in saved.runs}

    def is_elsewhere(run: Run) -> bool:
        if run.place in places:
            return live.interleaved.get(run.key) != saved.interleaved.get(run.key)
        is_known = run.key in saved.shapes or run.key in index.state_dict_metadata
        return is_known and not any(_lies_in(run, each) for each in saved.unplaced)

    return any(map(is_elsewhere, live.runs))


def may_suit_stock(live: ShardMap, index: Any, is_lenient: bool) -> bool:
    """Without a map. Also where there are no buckets at all, for which there are better words."""
    tensors = index.state_dict_metadata
    sizes = {at[:2]: tensors[key].size.numel() for at, key in bucket_keys(tensors).items()}
    has_sizes = all(
        sizes.get((live.shard, bucket), count if is_lenient else None) == count
        for bucket, count in live.buckets.items()
    )
    return not sizes or (has_sizes and not _is_cut_otherwise(live, tensors))


def _lies_in(run: Run, unplaced: Unplaced) -> bool:
    return run.bucket == unplaced.bucket and 0 <= run.start - unplaced.start < unplaced.size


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
