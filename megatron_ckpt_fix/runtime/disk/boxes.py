"""Rectangular parts of a tensor, and the runs of elements that fill them in row order."""

import math
from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def all_of(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.offset, self.shape, strict=True)))

    def shared_with(self, other: "Box") -> "Box":
        """Its size is 0 if they share nothing."""
        offset = tuple(map(max, self.offset, other.offset))
        ends = zip(offset, map(min, self.end, other.end), strict=True)
        return Box(offset, tuple(max(end - start, 0) for start, end in ends))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Picks this box out of an array that holds the outer one."""
        axes = zip(self.offset, self.end, outer.offset, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in axes)

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, "Box"]]:
        """The few boxes that its elements from `start` to `stop` fill, each with its first one."""
        start, stop = max(start, 0), min(stop, self.size)
        while start < stop:
            offset, shape, stride, is_cut = [], [], self.size, False
            for origin, length in zip(self.offset, self.shape, strict=True):
                stride //= length
                index = start // stride % length
                offset.append(origin + index)
                if is_cut:
                    shape.append(length)
                elif is_cut := start % stride == 0 and stride <= stop - start:
                    shape.append(min(length - index, (stop - start) // stride))
                else:
                    shape.append(1)
            block = Box(tuple(offset), tuple(shape))
            yield start, block
            start += block.size


def overlaps(box: Box, start: int, stop: int, wanted: Box) -> Iterator[tuple[slice, Box, Box]]:
    """What those elements of `box` hold of `wanted`.

    Each result is a range of the elements, the block that they fill, and its part that is wanted.
    """
    for first, block in box.blocks(start, stop):
        if (part := block.shared_with(wanted)).size:
            yield slice(first, first + block.size), block, part
