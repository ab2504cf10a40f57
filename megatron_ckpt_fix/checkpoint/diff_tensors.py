"""Compares two tensors, however each is cut into chunks."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .arrays import chunk_bits
from .catalogue import Item, Tensor
from .comparison import Tally, Tolerance, compare_bits
from .reader import Checkpoint


class Overlaps(NamedTuple):
    """A chunk of the first checkpoint, and the second's that share elements with it."""

    chunk: Item
    others: list[Item]

    def __str__(self) -> str:
        return str(self.chunk)


def overlaps(one: Sequence[Item], other: Sequence[Item]) -> Iterator[Overlaps]:
    """The second list is in the order of its offsets."""
    exact = {(chunk.offsets, chunk.sizes): chunk for chunk in other}
    starts = [chunk.offsets[:1] for chunk in other]
    reach = list(itertools.accumulate((_ends(chunk)[:1] for chunk in other), max))
    for chunk in (chunk for chunk in one if chunk.elements):
        if twin := exact.get((chunk.offsets, chunk.sizes)):
            yield Overlaps(chunk, [twin])
            continue
        first = bisect.bisect_right(reach, chunk.offsets[:1])
        nearby = other[first : bisect.bisect_left(starts, _ends(chunk)[:1])]
        yield Overlaps(
            chunk, [each for each in nearby if all(a < b for a, b in _shared(chunk, each))]
        )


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
