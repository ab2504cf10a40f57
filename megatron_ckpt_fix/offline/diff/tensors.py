"""Compares two tensors, however each is cut into pieces."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...runtime.disk.boxes import Box
from ..masters.pieces import Piece, PieceReader
from ..reader.catalogue import Item, Tensor
from .comparison import Tally, Tolerance, compare_bits


class Stored(NamedTuple):
    """A tensor of the index, or one state of a model tensor, wherever that is kept."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    pieces: list[Piece]

    @classmethod
    def of(cls, tensor: Tensor, chunks: Iterable[Item]) -> "Stored":
        pieces = [Piece(c, 0, Box(c.offsets, c.sizes)) for c in chunks if c.elements]
        return cls(tensor.key, tensor.dtype, tensor.shape, pieces)

    @property
    def elements(self) -> int:
        return sum(piece.box.size for piece in self.pieces)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Overlaps(NamedTuple):
    """A piece of the first checkpoint, and the second's that share elements with it."""

    piece: Piece
    others: list[Piece]
    key: str
    dtypes: tuple[str, str]

    def __str__(self) -> str:
        return str(self.piece.chunk)

    @property
    def cost(self) -> int:
        return self.piece.chunk.length * self.piece.box.size // self.piece.chunk.elements


class _Grid:
    """Finds pieces by a search along one axis after the other."""

    def __init__(self, pieces: Sequence[Piece], axis: int = 0) -> None:
        self._pieces, self._axis = pieces, axis
        rows = defaultdict(list)
        for piece in pieces if len(pieces) > 1 and axis < len(pieces[0].box.shape) else ():
            rows[piece.box.offset[axis]].append(piece)
        self._starts = sorted(rows)
        self._rows = [_Grid(rows[start], axis + 1) for start in self._starts]
        ends = (start + max(p.box.shape[axis] for p in rows[start]) for start in self._starts)
        self._reach = list(itertools.accumulate(ends, max))

    def overlapping(self, box: Box) -> list[Piece]:
        if not self._rows:
            return [each for each in self._pieces if each.box.shared_with(box).size]
        start = box.offset[self._axis]
        first = bisect.bisect_right(self._reach, start)
        last = bisect.bisect_left(self._starts, start + box.shape[self._axis])
        return [each for row in self._rows[first:last] for each in row.overlapping(box)]


def overlaps(one: Stored, other: Stored) -> list[Overlaps]:
    grid, dtypes = _Grid(other.pieces), (one.dtype, other.dtype)
    return [Overlaps(piece, grid.overlapping(piece.box), one.key, dtypes) for piece in one.pieces]


def compare_piece(
    first: PieceReader, second: PieceReader, tolerance: Tolerance | None, task: Overlaps
) -> Tally:
    tally, bits = Tally(), first.bits(task.piece)
    for other in task.others:
        box = task.piece.box.shared_with(other.box)
        # With a new axis, a scalar stays an array.
        a = bits[(None, *box.within(task.piece.box))]
        b = second.bits(other)[(None, *box.within(other.box))]
        tally = tally.plus(compare_bits(a, b, task.dtypes, tolerance))
    return tally
