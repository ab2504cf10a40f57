"""`ckpt_map.*.json`: which run of a `dp_reshardable` bucket is which part of which model tensor.

Each model-parallel shard of each optimizer has a file. `ckpt_fix.json` lists it with its CRC, and
it counts only then: a map that another save has left behind would mix up the state.
"""

import itertools
import json
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Damaged, PerhapsNewer, require_version
from ..paths import LAYOUT_MAP, is_layout_map
from .boxes import Box
from .checked_files import CheckedFolder

FORMAT = "dp_reshardable"
_VERSION = 1
_BUCKET_KEY = re.compile(
    r"(.*optimizer\.distributed\.dp_group_idx_\d+)"
    r"\.gbuf_idx_(\d+)\.dtype_.*\.bucket_idx_(\d+)\.(\w+)"
)

BucketId = tuple[int, int]  # The number of the buffer, and of the bucket in it.


class BucketKey(NamedTuple):
    """The parts of a bucket's key, but for the dtype, which releases spell in two ways."""

    shard: str  # Such as "chained_1.optimizer.distributed.dp_group_idx_3".
    bucket: BucketId
    state: str  # Such as "exp_avg".


class Run(NamedTuple):
    """A bucket's elements from `start` on fill a box of the model tensor `key`, in row order."""

    bucket: BucketId
    start: int
    key: str
    box: Box
    group: int | None  # The position of its parameter group in this shard's list.
    is_copy: bool  # Another shard has the same box, and counts, as it does for the weights.

    @property
    def place(self) -> tuple[BucketId, int, str, Box]:
        """Equal in two jobs whose buckets hold that box at the same position."""
        return self.bucket, self.start, self.key, self.box


class Unplaced(NamedTuple):
    """A parameter that the model does not store as plain runs of its elements."""

    bucket: BucketId
    start: int
    size: int
    key: str  # Empty if the model's state dict did not hold it.


class ShardMap(NamedTuple):
    shard: str
    buckets: dict[BucketId, int]  # Their sizes.
    shapes: dict[str, tuple[int, ...]]  # Of the whole model tensors.
    padded: frozenset[str]  # Those whose shape may change at a load, as a vocabulary's may.
    runs: list[Run]
    unplaced: list[Unplaced]
    # Tensors whose two runs really hold blocks of so many rows of each other, in turn.
    interleaved: Mapping[str, int] = {}
    # The job's model-parallel sizes, which show a move of what no map can place.
    parallel: Mapping[str, int] = {}

    def is_laid_out_like(self, other: "ShardMap") -> bool:
        def outline(each: ShardMap) -> tuple[Any, ...]:
            places = {run.place for run in each.runs}
            unplaced = each.unplaced and (set(each.unplaced), each.parallel)
            return each.buckets, each.shapes, places, unplaced, each.interleaved

        return outline(self) == outline(other)


def parse_key(key: str) -> BucketKey | None:
    found = _BUCKET_KEY.fullmatch(key)
    return BucketKey(found[1], (int(found[2]), int(found[3])), found[4]) if found else None


def bucket_keys(keys: Iterable[str]) -> dict[BucketKey, str]:
    """Those of the keys that name a bucket's state, by their parts."""
    return {parts: key for key in keys if (parts := parse_key(key))}


def file_name(shard: str) -> str:
    return LAYOUT_MAP.format(urllib.parse.quote(shard, safe=""))


def names_in(stored: CheckedFolder) -> list[str]:
    return sorted(filter(is_layout_map, stored.sidecar.files)) if stored.sidecar else []


def read(stored: CheckedFolder, name: str) -> ShardMap:
    """Takes one of `names_in`."""
    return decode(stored.read(name), stored.folder / name)


def encode(shard: ShardMap) -> bytes:
    runs, unplaced = defaultdict(list), defaultdict(list)
    for run in shard.runs:
        runs[run.bucket].append([run.start, run.key, *run.box, run.group, run.is_copy])
    for each in shard.unplaced:
        unplaced[each.bucket].append([each.start, each.size, each.key])
    content = {
        "version": _VERSION,
        "shard": shard.shard,
        "shapes": shard.shapes,
        "padded": sorted(shard.padded),
        "interleaved": shard.interleaved,
        "parallel": shard.parallel,
        "buckets": [
            {"id": bucket, "size": size, "runs": runs[bucket], "unplaced": unplaced[bucket]}
            for bucket, size in shard.buckets.items()
        ],
    }
    return json.dumps(content, separators=(",", ":")).encode()


def decode(content: bytes, path: Path) -> ShardMap:
    try:
        found = json.loads(content)
        require_version(found["version"], _VERSION, path, PerhapsNewer)
        shapes = {key: _sizes(shape) for key, shape in found["shapes"].items()}
        interleaved, parallel = found["interleaved"], found["parallel"]
        _sizes([*interleaved.values(), *parallel.values()])
        padded = frozenset(found["padded"])
        shard = ShardMap(str(found["shard"]), {}, shapes, padded, [], [], interleaved, parallel)
        for each in found["buckets"]:
            _add_bucket(shard, each)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error!r})") from None
    return shard


def _add_bucket(shard: ShardMap, found: dict[str, Any]) -> None:
    buffer, number, size = _sizes([*found["id"], found["size"]])
    bucket, spans = (buffer, number), [(size, 0)]
    shard.buckets[bucket] = size
    for start, key, offset, shape, group, is_copy in found["runs"]:
        box = Box(_sizes(offset), _sizes(shape))
        whole = shard.shapes[key]
        if len(box.shape) != len(whole) or box.shared_with(Box.all_of(whole)) != box:
            raise ValueError(f"a run lies outside {key!r}")
        _sizes([start, group or 0])
        shard.runs.append(Run(bucket, start, key, box, group, bool(is_copy)))
        spans.append((start, box.size))
    for start, count, key in found["unplaced"]:
        _sizes([start, count])
        shard.unplaced.append(Unplaced(bucket, start, count, str(key)))
        spans.append((start, count))
    spans.sort()
    if spans[-1] != (size, 0) or any(sum(a) > b[0] for a, b in itertools.pairwise(spans)):
        raise ValueError("its runs overlap, or leave their bucket")


def _sizes(values: Iterable[Any]) -> tuple[int, ...]:
    sizes = tuple(values)
    if not all(type(each) is int and 0 <= each < 2**62 for each in sizes):
        raise ValueError("a size is not a whole number")
    return sizes
