"""Finds a tensor's chunks by their place, where they lie on a grid."""

import bisect
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class _Axis(NamedTuple):
    """Stretches in order, none of them empty, and no two overlapping."""

    starts: tuple[int, ...]
    ends: tuple[int, ...]

    def starts_within(self, start: int, size: int) -> tuple[int, ...]:
        """Those of the stretches that share something with this one."""
        first = bisect.bisect_right(self.ends, start)
        return self.starts[first : bisect.bisect_left(self.starts, start + size)]


class Grid(NamedTuple):
    """No two of its chunks overlap, since each has a cell of its own. Cells may stay empty."""

    axes: list[_Axis]
    numbers: dict[tuple[int, ...], int]  # Of the chunks in their list, by offsets.

    @classmethod
    def of(cls, chunks: Sequence[Any]) -> "Grid | None":
        offsets, sizes = [tuple(c.offsets) for c in chunks], [tuple(c.sizes) for c in chunks]
        numbers = {offset: number for number, offset in enumerate(offsets)}
        if len(numbers) < len(chunks) or len({*map(len, offsets), *map(len, sizes)}) != 1:
            return None
        axes = []
        for along in zip(zip(*offsets, strict=True), zip(*sizes, strict=True), strict=True):
            stretches = sorted(set(zip(*along, strict=True)))
            starts, ends = zip(*((start, start + size) for start, size in stretches), strict=True)
            if min(along[1]) <= 0 or any(map(operator.gt, ends, starts[1:])):
                return None
            axes.append(_Axis(starts, ends))
        return cls(axes, numbers)

    def lies_within(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.axes) and all(
            axis.starts[0] >= 0 and axis.ends[-1] <= length
            for axis, length in zip(self.axes, shape, strict=True)
        )

    def overlapping(self, box: Any) -> Iterator[int] | None:
        """The numbers of the chunks, or None if the box spans more cells than there are chunks."""
        starts = list(map(_Axis.starts_within, self.axes, box.offsets, box.sizes))
        if math.prod(map(len, starts)) > len(self.numbers):
            return None
        return (self.numbers[cell] for cell in itertools.product(*starts) if cell in self.numbers)
