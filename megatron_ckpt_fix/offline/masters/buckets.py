"""The shape of a `dp_reshardable` bucket, told from its chunks.

Each rank stores one chunk for its part of each parameter, and one for each gap. Parameters start
at multiples of 64, so a gap never does, and ends at the next one at the latest.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from ...runtime.disk.layout_map import BucketId, Run, ShardMap, Unplaced, parse_key
from ...runtime.paths import SHARD
from ..reader import keys
from ..reader.arrays import Line
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint

_ALIGNMENT = 64


class Bucket:
    def __init__(self, name: str, states: dict[str, Line]) -> None:
        self.name, self.states = name, states
        self.masters = states["param"]
        self.weight_dtype = keys.role_of(self.masters.tensor.key).weight_dtype
        self.size = self.masters.tensor.shape[0]
        self.gaps: set[int] = set()  # By their start.
        self.possible_gaps: set[int] = set()  # Or the end of a parameter that two ranks share.
        self.ends = [chunk.offsets[0] + chunk.elements for chunk in self.masters.chunks]
        self._sure_ends: list[int] = []
        for before, chunk in zip(self.masters.chunks, self.masters.chunks[1:], strict=False):
            start = chunk.offsets[0]
            is_boundary = _writer(before) == _writer(chunk) or before.offsets[0] in self.gaps
            if is_boundary:
                self._sure_ends.append(start)
            if 0 < start % _ALIGNMENT <= _ALIGNMENT - chunk.elements:
                (self.gaps if is_boundary else self.possible_gaps).add(start)
        self._sure_ends.append(self.size)
        self.contents: list[Run | Unplaced] | None = None  # By its map, if it has one.

    def adopt(self, contents: list[Run | Unplaced]) -> None:
        """Takes its part of a map, which leaves no doubt about the gaps."""
        spans = ((c.start, c.box.size if isinstance(c, Run) else c.size) for c in contents)
        held = {chunk for span in spans for chunk, _, _ in self.masters.pieces(*span)}
        self.gaps = {chunk.offsets[0] for chunk in self.masters.chunks if chunk not in held}
        self.contents, self.possible_gaps = contents, set()

    def room_at(self, start: int) -> int:
        """The most elements that a parameter can have from there."""
        return self._sure_ends[bisect.bisect_right(self._sure_ends, start)] - start

    @property
    def sure_starts(self) -> set[int]:
        """Where a parameter is known to start."""
        return {at for at in (0, *self._sure_ends[:-1]) if at % _ALIGNMENT == 0}

    def starts_after(self, end: int) -> tuple[int, ...]:
        """Where the state may go on after a parameter, or a part of one, that ends there."""
        aligned = min(end + -end % _ALIGNMENT, self.size)
        if end in self.gaps:
            return (aligned,)
        return (end, aligned) if end in self.possible_gaps else (end,)

    def ends_in_room_at(self, start: int) -> list[int]:
        limits = start, start + self.room_at(start)
        return self.ends[slice(*(bisect.bisect_right(self.ends, each) for each in limits))]

    def end_of_chunk_at(self, position: int) -> int:
        return self.ends[bisect.bisect_right(self.ends, position)]

    def __str__(self) -> str:
        return self.name


def buckets_of(checkpoint: Checkpoint, maps: Iterable[ShardMap] = ()) -> list[Bucket]:
    states: dict[str, dict[str, Line]] = defaultdict(dict)
    for key, tensor in checkpoint.tensors.items():
        role = keys.role_of(key)
        if role.bucket and len(tensor.shape) == 1:
            line = Line(checkpoint, tensor)
            edges = [0, *(chunk.offsets[0] + chunk.elements for chunk in line.chunks)]
            if edges == [*(chunk.offsets[0] for chunk in line.chunks), tensor.shape[0]]:
                states[role.bucket][role.state] = line
    buckets = [Bucket(name, lines) for name, lines in states.items() if "param" in lines]
    contents: dict[tuple[str, BucketId], list[Run | Unplaced]] = defaultdict(list)
    for shard in maps:
        for run in shard.runs:
            contents[shard.shard, run.bucket].append(run)
        for unplaced in shard.unplaced:
            contents[shard.shard, unplaced.bucket].append(unplaced)
    for bucket in buckets:
        if (parts := parse_key(bucket.masters.tensor.key)) and parts[:2] in contents:
            bucket.adopt(contents[parts[:2]])
    return buckets


def _writer(chunk: Item) -> str:
    found = SHARD.match(chunk.file)
    return found[1] if found else chunk.file
