"""Stored tensors as numpy arrays of their bit patterns, mapped from the files."""

import bisect
import functools
import mmap
from collections.abc import Iterator
from typing import Any

import numpy

from .catalogue import Item, Tensor
from .checkpoint import Checkpoint, Opened, OpenedChunk
from .dtypes import DTYPES
from .leaves import View

Array = numpy.ndarray[Any, Any]

BLOCK = 256 << 10  # Elements at a time, which bounds the temporary arrays.


def record_bytes(opened: Opened | OpenedChunk, record: str) -> Array:
    at, size = opened.archive.position_of(record), opened.archive.size_of(record)
    if not size:
        return numpy.empty(0, numpy.uint8)
    skipped = at % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(
        opened.descriptor, skipped + size, access=mmap.ACCESS_READ, offset=at - skipped
    )
    return numpy.frombuffer(pages, numpy.uint8, size, skipped)


def bits_in(record: Array, view: View) -> Array:
    size = DTYPES[view.dtype].size
    kind = f"<u{size}" if size <= 8 else f"V{size}"
    if not view.count:
        return numpy.empty(0, kind)
    strides = [
        step * size if n > 1 else 0 for n, step in zip(view.shape, view.strides, strict=True)
    ]
    return numpy.ndarray(view.shape, kind, record.data, view.offset * size, strides)


def chunk_bits(checkpoint: Checkpoint, chunk: Item) -> Array:
    opened = checkpoint.open_chunk(chunk)
    return bits_in(record_bytes(opened, opened.view.record), opened.view).reshape(chunk.sizes)


def flat(array: Array) -> Any:
    """To be sliced. Where the elements are not in order, only each slice is copied."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def blocks(count: int) -> Iterator[slice]:
    return (slice(at, min(at + BLOCK, count)) for at in range(0, count, BLOCK))


class Line:
    """A tensor of one dimension, across its chunks."""

    def __init__(self, checkpoint: Checkpoint, tensor: Tensor) -> None:
        self._checkpoint, self.tensor = checkpoint, tensor
        self.chunks = [chunk for chunk in tensor.chunks if chunk.elements]
        self._starts = [chunk.offsets[0] for chunk in self.chunks]

    def pieces(self, start: int, count: int) -> Iterator[tuple[Item, int, int]]:
        """The chunks that hold that range, each with the start and the count within it."""
        first = max(bisect.bisect_right(self._starts, start) - 1, 0)
        for chunk in self.chunks[first : bisect.bisect_left(self._starts, start + count)]:
            skipped = max(start - chunk.offsets[0], 0)
            yield chunk, skipped, min(chunk.elements, start + count - chunk.offsets[0]) - skipped

    def read(self, start: int, count: int) -> Array:
        return numpy.concatenate(
            [chunk_bits(self._checkpoint, c)[at : at + n] for c, at, n in self.pieces(start, count)]
        )


def as_numbers(bits: Array, dtype: str) -> Array | None:
    """None for a type whose values are not known."""
    if dtype == "bfloat16":
        return (bits.astype(numpy.uint32) << 16).view(numpy.float32)
    if dtype == "float8_e5m2":
        return (bits.astype(numpy.uint16) << 8).view(numpy.float16)
    if dtype == "float8_e4m3fn":
        return _e4m3_values()[bits]
    return bits.view(DTYPES[dtype].code) if DTYPES[dtype].code else None


def rounded(masters: Array, dtype: str) -> Array:
    """The bits of float32 as those of a weight's type: to nearest, and ties to even."""
    if dtype == "bfloat16":
        upper: Array = (masters + (0x7FFF + ((masters >> 16) & 1))) >> 16
        return upper.astype(numpy.uint16)
    with numpy.errstate(all="ignore"):
        return masters.view(numpy.float32).astype(dtype).view(f"u{DTYPES[dtype].size}")


@functools.cache
def _e4m3_values() -> Array:
    codes = numpy.arange(256)
    exponent, fraction = (codes >> 3) & 15, (codes & 7) / 8
    size = numpy.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)
    return numpy.where(codes & 127 == 127, numpy.nan, numpy.where(codes & 128, -size, size))
