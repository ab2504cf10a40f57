"""Compares two tensors, however each is cut into chunks."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..reader.arrays import chunk_bits
from ..reader.catalogue import Item, Tensor
from ..reader.checkpoint import Checkpoint
from .comparison import Tally, Tolerance, compare_bits


class Overlaps(NamedTuple):
    """A chunk of the first checkpoint, and the second's that share elements with it."""

    chunk: Item
    others: list[Item]

    def __str__(self) -> str:
        return str(self.chunk)


class _Grid:
    """Finds chunks by a search along one axis after the other."""

    def __init__(self, chunks: Sequence[Item], axis: int = 0) -> None:
        self._chunks, self._axis = chunks, axis
        rows = defaultdict(list)
        for chunk in chunks if len(chunks) > 1 and axis < len(chunks[0].offsets) else ():
            rows[chunk.offsets[axis]].append(chunk)
        self._starts = sorted(rows)
        self._rows = [_Grid(rows[start], axis + 1) for start in self._starts]
        ends = (start + max(c.sizes[axis] for c in rows[start]) for start in self._starts)
        self._reach = list(itertools.accumulate(ends, max))

    def overlapping(self, chunk: Item) -> list[Item]:
        if not self._rows:
            return [each for each in self._chunks if all(a < b for a, b in _shared(chunk, each))]
        first = bisect.bisect_right(self._reach, chunk.offsets[self._axis])
        last = bisect.bisect_left(self._starts, _ends(chunk)[self._axis])
        return [each for row in self._rows[first:last] for each in row.overlapping(chunk)]


def overlaps(one: Sequence[Item], other: Sequence[Item]) -> list[Overlaps]:
    grid = _Grid(other)
    return [Overlaps(chunk, grid.overlapping(chunk)) for chunk in one if chunk.elements]


def compare_chunk(
    first: Checkpoint, second: Checkpoint, tolerance: Tolerance | None, task: Overlaps
) -> Tally:
    tally, bits = Tally(), chunk_bits(first, task.chunk)
    for other in task.others:
        box = _shared(task.chunk, other)
        pair = bits[_within(task.chunk, box)], chunk_bits(second, other)[_within(other, box)]
        tally = tally.plus(compare_bits(*pair, first.tensors[task.chunk.key].dtype, tolerance))
    return tally


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _ends(chunk: Item) -> tuple[int, ...]:
    return tuple(at + size for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def _shared(one: Item, other: Item) -> list[tuple[int, int]]:
    starts, ends = map(max, one.offsets, other.offsets), map(min, _ends(one), _ends(other))
    return list(zip(starts, ends, strict=True))


def _within(chunk: Item, box: list[tuple[int, int]]) -> tuple[slice | None, ...]:
    spans = (slice(a - at, b - at) for (a, b), at in zip(box, chunk.offsets, strict=True))
    return None, *spans  # With a new axis, a scalar stays an array.
