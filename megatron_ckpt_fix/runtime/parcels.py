"""Brings data from all ranks to rank 0 with one all-reduce and one reduce.

A gather would send every replica's copy, and NCCL would keep a buffer for each peer on rank 0's
GPU. Here the ranks first fill in a table of what they have, from which each works out the same
places in one buffer. Equal parcels share a place: their label is sent once, and their numbers add.
"""

import hashlib
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from .collectives import all_reduce_sum, rank, reduce_sum_to_rank_0, size

_WORD = 8  # Bytes.


class Parcel(NamedTuple):
    label: bytes
    numbers: Any = ()  # They are summed modulo 2**64.
    context: bytes = b""  # Not sent. It keeps apart equal labels that mean different things.

    @classmethod
    def of(cls, value: Any) -> "Parcel":
        """Plain values only, since a patched tree's classes are in other modules than ours."""
        return cls(pickle.dumps(value))

    @property
    def value(self) -> Any:
        return pickle.loads(self.label)


class Delivery(NamedTuple):
    """What the ranks have given at one position of their lists."""

    parcels: list[Parcel]  # The distinct ones, in the order of their lowest ranks.
    of_rank: list[int]  # For each rank, which of those is its own.

    @classmethod
    def of_one_rank(cls, parcel: Parcel) -> "Delivery":
        return cls([parcel._replace(numbers=numpy.array(parcel.numbers, numpy.uint64))], [0])

    def distinct_values(self) -> list[Any]:
        return [parcel.value for parcel in self.parcels]

    def value_of_each_rank(self) -> list[Any]:
        values = self.distinct_values()
        return [values[number] for number in self.of_rank]


def reduce_to_rank_0(parcels: Sequence[Parcel]) -> list[Delivery]:
    """Every rank gives equally many. Rank 0 gets a delivery for each, and the others nothing."""
    table = numpy.zeros((len(parcels), size(), 3), numpy.int64)
    table[:, rank()] = [_outline(parcel) for parcel in parcels]
    places = _places_for(all_reduce_sum(table))
    buffer = numpy.zeros(places[-1].end, numpy.uint64)
    for place, parcel in zip(places, parcels, strict=True):
        place.put(parcel, buffer)
    summed = reduce_sum_to_rank_0(buffer.view(numpy.int64))
    return [] if summed is None else [place.take(summed.view(numpy.uint64)) for place in places]


def _outline(parcel: Parcel) -> tuple[int, int, int]:
    lengths = len(parcel.label), len(parcel.numbers)
    content = repr(lengths).encode() + parcel.label + parcel.context
    digest = hashlib.blake2b(content, digest_size=_WORD).digest()
    return int.from_bytes(digest, "little", signed=True), *lengths


def _places_for(table: Any) -> list["_Places"]:
    places: list[_Places] = []
    for outlines in table:
        places.append(_Places(outlines, places[-1].end if places else 0))
    return places


class _Places:
    """Where the parcels of one position lie in the buffer: each one's numbers, then its label."""

    def __init__(self, outlines: Any, start: int) -> None:
        _, lowest, of_rank = numpy.unique(outlines[:, 0], return_index=True, return_inverse=True)
        self._senders = numpy.sort(lowest)
        self._of_rank = numpy.searchsorted(self._senders, lowest[of_rank])
        self._lengths, self._counts = outlines[self._senders, 1:].T
        words = self._counts + (self._lengths + _WORD - 1) // _WORD
        self._starts = start + numpy.cumsum(words) - words
        self.end = start + int(words.sum())

    def put(self, parcel: Parcel, buffer: Any) -> None:
        own = self._of_rank[rank()]
        place, count = buffer[self._starts[own] :], len(parcel.numbers)
        place[:count] += numpy.array(parcel.numbers, numpy.uint64)
        if self._senders[own] == rank():
            place[count:].view(numpy.uint8).data[: len(parcel.label)] = parcel.label

    def take(self, buffer: Any) -> Delivery:
        content, parcels = buffer.view(numpy.uint8).data, []
        spans = (each.tolist() for each in (self._starts, self._counts, self._lengths))
        for start, count, length in zip(*spans, strict=True):
            label = content[(start + count) * _WORD :][:length]
            parcels.append(Parcel(bytes(label), buffer[start : start + count]))
        return Delivery(parcels, self._of_rank.tolist())
