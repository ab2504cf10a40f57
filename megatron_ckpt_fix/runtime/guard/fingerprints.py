"""A sum of a tensor's bit patterns, weighted by position, modulo 2**64. It adds up over shards.

Each element counts with the product of an odd weight for its row and one for its column, so any
change to a single element changes the sum. It guards against accidents, not adversaries.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from ..host_view import host_view

_CHUNK = 2**22  # Elements. On a device each takes 8 bytes while its chunk is summed.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROWS, _COLUMNS = 1 << 62, 0  # Where the two kinds of weight start in one random sequence.


class Box(NamedTuple):
    """A rectangular part of a tensor of the shape `whole`."""

    whole: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "Box":
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))


def is_readable(tensor: Any) -> bool:
    """Not so if it is quantized or distributed, or if its memory has been given up."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.element_size() in _INTEGERS
        and not tensor.is_meta
        and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())
    )


def bits_of(tensor: torch.Tensor | None) -> Any:
    """Its elements as integers, in row order."""
    if tensor is None or not tensor.numel():
        return ()
    return _on_device(tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()]))


class Sums:
    """Collects sums without waiting for a device. Drop it afterwards: it caches weights there."""

    def __init__(self) -> None:
        self._terms: dict[Any, list[Any]] = {}
        self._weights: dict[tuple[Any, ...], Any] = {}

    def add(self, key: Any, tensor: torch.Tensor | None, box: Box, start: int = 0) -> None:
        """The tensor holds the box's elements in row order, from `start` on. None is zeros."""
        self.add_bits(key, bits_of(tensor), box, start)

    def add_bits(self, key: Any, bits: Any, box: Box, start: int) -> None:
        """Takes a run of what `bits_of` gives."""
        terms = self._terms.setdefault(key, [])
        if not len(bits):
            return
        box = box if box.shape else Box.all_of((1,))
        device = None if isinstance(bits, numpy.ndarray) else bits.device
        at = 0
        for rows, columns in _blocks(start, start + len(bits), box.shape[-1]):
            block = bits[at : at + len(rows) * len(columns)].reshape(len(rows), -1)
            at += len(rows) * len(columns)
            down, across = self._weights_of(box, rows, columns, device)
            if device is None:
                terms.append(numpy.einsum("ij,j->i", block, across, dtype=numpy.int64) @ down)
            else:  # Devices have no matrix product of integers.
                terms.append(((block * across).sum(1) * down).sum())

    def totals(self) -> dict[Any, int]:
        """Waits once for each device."""
        totals, waiting = dict.fromkeys(self._terms, 0), defaultdict(list)
        for key, terms in self._terms.items():
            for term in terms:
                waiting[term.device if isinstance(term, torch.Tensor) else None].append((key, term))
        for device, pairs in waiting.items():
            keys, terms = map(list, zip(*pairs, strict=True))
            for key, term in zip(
                keys, torch.stack(terms).tolist() if device else terms, strict=True
            ):
                totals[key] = (totals[key] + int(term)) % 2**64
        return totals

    def _weights_of(self, box: Box, rows: range, columns: range, device: Any) -> list[Any]:
        key = box, rows, columns, device
        if key not in self._weights:
            number, stride = numpy.zeros(len(rows), numpy.int64), 1
            rest = numpy.arange(rows.start, rows.stop)
            for whole, offset, length in list(zip(*box, strict=True))[-2::-1]:
                rest, index = numpy.divmod(rest, length)
                number, stride = number + (index + offset) * stride, stride * whole
            column = numpy.arange(columns.start, columns.stop) + box.offset[-1]
            both = [_odd_noise(number + _ROWS), _odd_noise(column + _COLUMNS)]
            both = [torch.from_numpy(each).to(device) for each in both] if device else both
            if len(rows) + len(columns) > 2**16:  # Too large to keep.
                return both
            self._weights[key] = both
        return list(self._weights[key])


def _on_device(bits: torch.Tensor) -> Any:
    """On the host numpy is twice as fast as torch, and needs no scratch memory."""
    return host_view(bits) if bits.is_cpu else bits


def _blocks(start: int, stop: int, width: int) -> Iterator[tuple[range, range]]:
    """The rows and columns of rectangles that cover a run of elements."""
    while start < stop:
        row, column = divmod(start, width)
        count = min(stop - start, _CHUNK)
        if column or count < width:
            block = range(row, row + 1), range(column, min(width, column + count))
        else:
            block = range(row, row + count // width), range(width)
        yield block
        start += math.prod(map(len, block))


def _odd_noise(numbers: Any) -> Any:
    """SplitMix64. Stored sums depend on it, so it must never change."""
    mixed = (numbers + 1).view(numpy.uint64) * numpy.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> numpy.uint64(shift))) * numpy.uint64(factor)
    return (mixed ^ (mixed >> numpy.uint64(31)) | numpy.uint64(1)).view(numpy.int64)
