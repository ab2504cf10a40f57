"""Where the optimizer's state of a model tensor is stored, as pieces of chunks."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
from zlib_ng import zlib_ng

from ...runtime.disk.atlas import Atlas
from ...runtime.disk.boxes import Box
from ...runtime.disk.layout_map import BucketId, Run, bucket_keys
from ...runtime.errors import CheckpointFixError
from ..reader.arrays import BLOCK, Array, Line, bits_in, blocks, flat, record_bytes
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint

_MOST_ASSEMBLED = 16 * BLOCK  # Elements that are put together in memory at a time.


class Piece(NamedTuple):
    """The chunk's elements from `start` on fill a box of the model tensor, in row order."""

    chunk: Item
    start: int
    box: Box


class MappedState:
    """Finds pieces in the buckets. It reads only the index."""

    def __init__(self, checkpoint: Checkpoint, atlas: Atlas) -> None:
        self._folder, self._atlas = checkpoint.folder, atlas
        self._lines: dict[tuple[str, BucketId], dict[str, Line]] = defaultdict(dict)
        for (shard, bucket, state), key in bucket_keys(checkpoint.tensors).items():
            self._lines[shard, bucket][state] = Line(checkpoint, checkpoint.tensors[key])

    def states_of(self, key: str) -> dict[str, str]:
        """The type of each state that the model tensor has, such as {"exp_avg": "float32"}."""
        first, *others = (
            {state: line.tensor.dtype for state, line in self._lines[shard, run.bucket].items()}
            for shard, run in self._atlas.sources[key]
        )
        if any(other != first for other in others):
            raise CheckpointFixError(f"in {self._folder}, parts of {key} differ in their states")
        return first

    def pieces(self, key: str, state: str, box: Box) -> list[Piece]:
        """Those that share an element with the box. They lack what the maps do not cover."""
        found = (self.pieces_of(*source, state) for source in self._atlas.sources_of(key, box))
        return [piece for each in found for piece in each if piece.box.shared_with(box).size]

    def pieces_of(self, shard: str, run: Run, state: str) -> list[Piece]:
        """They fill the run's box, in row order."""
        line, found = self._lines[shard, run.bucket].get(state), []
        if not line:
            raise CheckpointFixError(f"in {self._folder}, {shard} lacks {state!r} for {run.key}")
        for chunk, skipped, count in line.pieces(run.start, run.box.size):
            at = chunk.offsets[0] - run.start  # Where the chunk starts, counted in the run.
            boxes = run.box.blocks(at + skipped, at + skipped + count)
            found += [Piece(chunk, first - at, block) for first, block in boxes]
        if sum(piece.box.size for piece in found) != run.box.size:
            raise CheckpointFixError(f"{self._folder} lacks a part of {line.tensor.key}")
        return found


class PieceReader:
    """For a worker. It checks a chunk's CRC once in each process, before it hands out any of it."""

    def __init__(self, checkpoint: Checkpoint, checks_crcs: bool = True) -> None:
        self._checkpoint, self._checks_crcs = checkpoint, checks_crcs
        self._checked: set[Item] = set()
        self._opened = functools.lru_cache(maxsize=8)(self._open)

    def bits(self, piece: Piece) -> Array:
        """In the shape of its box. It is mapped from the file, and not a copy."""
        found = self._opened(piece.chunk)
        if found.size != piece.box.size:
            found = flat(found)[piece.start : piece.start + piece.box.size]
        return found.reshape(piece.box.shape)

    def stream(self, pieces: Sequence[Piece], box: Box) -> Iterator[Array]:
        """The bits of the box in row order, as contiguous arrays. The pieces must cover it.

        Nothing is copied if each piece is a run of the box's elements, as those of a `Run` are.
        """
        if sum(piece.box.shared_with(box).size for piece in pieces) != box.size:
            raise CheckpointFixError(f"{self._checkpoint.folder} lacks a part of a tensor's state")
        if all(_is_run_of(piece.box, box) for piece in pieces):
            for piece in sorted(pieces, key=lambda each: each.box.offset):
                if (bits := self.bits(piece)).flags.c_contiguous:
                    yield bits.reshape(-1)
                else:
                    yield from (bits.flat[block] for block in blocks(bits.size))
            return
        for start in range(0, box.size, _MOST_ASSEMBLED):
            for _, block in box.blocks(start, start + _MOST_ASSEMBLED):
                parts = [(p, part) for p in pieces if (part := p.box.shared_with(block)).size]
                whole = numpy.empty(block.shape, self.bits(parts[0][0]).dtype)
                for piece, part in parts:
                    whole[part.within(block)] = self.bits(piece)[part.within(piece.box)]
                yield whole.reshape(-1)

    def _open(self, chunk: Item) -> Array:
        opened = self._checkpoint.open_chunk(chunk)
        record = record_bytes(opened, opened.view.record)
        if self._checks_crcs and chunk not in self._checked:
            opened.archive.check_crc(opened.view.record, zlib_ng.crc32(record.data))
            self._checked.add(chunk)
        return bits_in(record, opened.view)


def _is_run_of(inner: Box, outer: Box) -> bool:
    """Whether its elements follow each other in the outer box's row order."""
    axis = next((n for n, length in enumerate(inner.shape) if length > 1), len(inner.shape))
    return inner.shared_with(outer) == inner and inner.shape[axis + 1 :] == outer.shape[axis + 1 :]
