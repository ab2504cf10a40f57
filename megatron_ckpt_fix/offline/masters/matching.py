"""Finds the weights that a bucket's masters belong to. The checkpoint does not record that.

Masters normally round to their weight, so its first elements identify it. Failing that, the weight
may lag by one update, which the moments let us undo.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy
from zlib_ng import zlib_ng

from ..reader import keys
from ..reader.arrays import Array, as_numbers, blocks, chunk_bits, flat, rounded
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts, is_number
from ..workers import Team
from .buckets import Bucket
from .updates import direction

WEIGHT_DTYPES = ("bfloat16", "float16", "float32")
HEAD = 256
_SMALL = 1 << 16  # Norms and biases can look alike, so these are compared whole.
LEAST_PART = 16  # A smaller weight might match a part of a parameter by chance.
_GLANCE, _SHORTLIST = 8, 32  # So many elements choose so many large weights to look at.
_MARGIN = 4  # How many times farther, squared, the second best weight must be.


class BucketRange(NamedTuple):
    start: int
    elements: int
    weight: Item | None
    possible_sizes: tuple[int, ...] = ()  # Those that the weight could have, if none was found.


def matcher_for(checkpoint: Checkpoint, facts: Facts, dtype: str, team: Team) -> "Matcher":
    def head_of(weight: Item) -> bytes:
        return bytes(flat(chunk_bits(checkpoint, weight))[:HEAD].tobytes())

    weights = sorted(
        chunk
        for key, tensor in checkpoint.tensors.items()
        if tensor.dtype == dtype and not keys.is_optimizer(key)
        for chunk in tensor.chunks
        if chunk.elements
    )
    heads = team.map("Reading weights", head_of, weights)
    return Matcher(checkpoint, facts, dtype, dict(zip(weights, heads, strict=True)))


class Matcher:
    """For the weights of one type."""

    def __init__(
        self, checkpoint: Checkpoint, facts: Facts, dtype: str, heads: dict[Item, bytes]
    ) -> None:
        self._checkpoint, self._facts, self._dtype, self._heads = checkpoint, facts, dtype, heads
        self._by_head: dict[bytes, list[Item]] = defaultdict(list)
        self._by_size: dict[int, list[Item]] = defaultdict(list)
        for weight, head in heads.items():
            self._by_head[head].append(weight)
            self._by_size[weight.elements].append(weight)
        self.sizes = sorted(self._by_size)
        self._digest = functools.cache(self._digest_of)
        self._head_values = functools.cache(self._head_values_of)
        self._glances = functools.cache(lambda size: self._head_values(size)[:, :_GLANCE].T.copy())

    def walk(self, bucket: Bucket) -> list[BucketRange]:
        """Every range of the bucket but its gaps."""
        matches: list[BucketRange] = []
        ties: dict[tuple[tuple[Item, ...], bytes], list[int]] = defaultdict(list)
        at, ends = 0, set(bucket.ends)
        while at < bucket.size:
            end = bucket.end_of_chunk_at(at)
            if at not in bucket.gaps and at not in bucket.possible_gaps:
                room = bucket.room_at(at)
                sizes = sorted((n for n in self._by_size if n <= room), reverse=True)
                whole = [n for n in sizes if at + n in ends]
                # Megatron stores some parameters in parts, such as the halves of a gated MLP.
                parts = [n for n in sizes if at + n not in ends and n >= LEAST_PART]
                equal = self._equal(bucket, at, whole + parts)
                found = [equal] if equal else self._lagging(bucket, at, whole)
                found = found or self._lagging(bucket, at, parts)
                if len(found) == 1:
                    end = at + found[0].elements
                    matches.append(BucketRange(at, end - at, found[0]))
                else:
                    if {weight.elements for weight in found} == {end - at} and end - at <= _SMALL:
                        content = self._rounded(bucket, at, end - at).tobytes()
                        ties[tuple(found), content].append(len(matches))
                    halves = (n for n in parts if at + 2 * n in ends)
                    matches.append(BucketRange(at, end - at, None, (*whole, *halves)))
            at = end
        # The norms of queries and keys can be twins. If their masters are too, any order is right.
        for (weights, _), numbers in ties.items():
            if len(numbers) == len(weights):
                for number, weight in zip(numbers, weights, strict=True):
                    matches[number] = BucketRange(matches[number].start, weight.elements, weight)
        return matches

    def starting_as(self, masters: Array, size: int) -> tuple[Item, ...]:
        """The weights of that size whose head is what the masters' head rounds to."""
        alike = self._by_head.get(rounded(masters[:size], self._dtype).tobytes(), ())
        return tuple(weight for weight in alike if weight.elements == size)

    def equal_among(self, bucket: Bucket, at: int, weights: tuple[Item, ...]) -> tuple[Item, ...]:
        """Takes what `starting_as` gives. It reads the masters once, however many those are."""
        parts = blocks(weights[0].elements)
        values = (self._rounded(bucket, at + part.start, part.stop - part.start) for part in parts)
        digest = _crc_of(values)
        return tuple(weight for weight in weights if self._digest(weight) == digest)

    def near(self, bucket: Bucket, at: int, size: int) -> tuple[Item, ...]:
        """The weights of that size whose head is related to the masters, as they are or were."""
        for rows in (self._shortlist(bucket, at, size), numpy.arange(len(self._by_size[size]))):
            rows = rows[self._distances(bucket, at, self._head_values(size)[rows]) < numpy.inf]
            if len(rows) < 2:  # Otherwise the shortlist may have missed some more.
                break
        return tuple(self._by_size[size][row] for row in rows)

    def is_near(self, bucket: Bucket, at: int, weight: Item) -> bool:
        """The same test on the whole of it."""
        bits = flat(chunk_bits(self._checkpoint, weight))
        return all(
            self._distances(bucket, at + part.start, self._values(bits[part])[None])[0] < numpy.inf
            for part in blocks(weight.elements)
        )

    def _equal(self, bucket: Bucket, at: int, sizes: list[int]) -> Item | None:
        if not sizes:
            return None
        head = rounded(bucket.masters.read(at, min(max(sizes), HEAD)), self._dtype)
        for size in sizes:
            alike = [w for w in self._by_head.get(head[:size].tobytes(), ()) if w.elements == size]
            if size <= HEAD or (size > _SMALL and len(alike) == 1):
                if alike:
                    return alike[0]
                continue
            for weight in alike:
                bits = flat(chunk_bits(self._checkpoint, weight))
                if all(
                    numpy.array_equal(
                        bits[part], self._rounded(bucket, at + part.start, part.stop - part.start)
                    )
                    for part in blocks(size)
                ):
                    return weight
        return None

    def _lagging(self, bucket: Bucket, at: int, sizes: list[int]) -> list[Item]:
        """The nearest weight, and those that are nearly as near."""
        ranked: list[tuple[float, Item]] = []
        for size in sizes:
            rows = self._shortlist(bucket, at, size)
            distances = self._distances(bucket, at, self._head_values(size)[rows])
            close = numpy.flatnonzero(distances <= _MARGIN * distances.min())
            ranked += [(distances[n], self._by_size[size][rows[n]]) for n in close]
        close_ones = _contenders(ranked)
        if len(close_ones) > 1:
            ranked = [(self._whole_distance(bucket, at, weight), weight) for weight in close_ones]
            close_ones = _contenders(ranked)
        return sorted(close_ones)

    def _shortlist(self, bucket: Bucket, at: int, size: int) -> Array:
        """The numbers of the weights of that size that deserve a closer look."""
        count = len(self._by_size[size])
        if size <= _SMALL or count <= _SHORTLIST:  # Else there may be thousands of experts.
            return numpy.arange(count)
        first = self._values(self._rounded(bucket, at, _GLANCE))
        rough = numpy.square(self._glances(size) - first[:, None]).sum(axis=0)
        return numpy.argpartition(rough, _SHORTLIST)[:_SHORTLIST]

    def _digest_of(self, weight: Item) -> int:
        bits = flat(chunk_bits(self._checkpoint, weight))
        return _crc_of(bits[part] for part in blocks(weight.elements))

    def _whole_distance(self, bucket: Bucket, at: int, weight: Item) -> float:
        bits = flat(chunk_bits(self._checkpoint, weight))[:_SMALL]
        return float(self._distances(bucket, at, self._values(bits)[None])[0])

    def _distances(self, bucket: Bucket, at: int, weights: Array) -> Array:
        """Of each row, from the masters as they are or were. Infinite if they are unrelated."""
        count = weights.shape[1]
        masters = bucket.masters.read(at, count)
        with numpy.errstate(all="ignore"):
            earlier = masters.view(numpy.float32) + self._last_update(bucket, at, count)
            now, before = (
                self._values(rounded(bits, self._dtype)) for bits in (masters, earlier.view("u4"))
            )
            distances = numpy.fmin((weights - now) ** 2, (weights - before) ** 2).mean(axis=1)
            return numpy.where(distances <= (now**2).mean() / _MARGIN, distances, numpy.inf)

    def _last_update(self, bucket: Bucket, at: int, count: int) -> Array | float:
        """Roughly, since the stored rate is already the next step's."""
        lines = [bucket.states.get(name) for name in ("exp_avg", "exp_avg_sq")]
        moments = [
            line.read(at, count).view(numpy.float32)
            for line in lines
            if line and (line.tensor.dtype, line.tensor.shape) == ("float32", (bucket.size,))
        ]
        update = direction(moments, self._facts) if len(moments) == 2 else None
        rate = self._facts.groups[0].get("lr") if self._facts.groups else None
        return update * numpy.float32(rate) if update is not None and is_number(rate) else 0.0

    def _rounded(self, bucket: Bucket, at: int, count: int) -> Array:
        return rounded(bucket.masters.read(at, count), self._dtype)

    def _head_values_of(self, size: int) -> Array:
        heads = [self._heads[weight] for weight in self._by_size[size]]
        bits = numpy.frombuffer(b"".join(heads), f"u{len(heads[0]) // min(size, HEAD)}")
        return self._values(bits).reshape(len(heads), -1)

    def _values(self, bits: Array) -> Array:
        return numpy.asarray(as_numbers(bits, self._dtype), numpy.float32)


def _crc_of(parts: Iterable[Array]) -> int:
    return functools.reduce(lambda crc, part: zlib_ng.crc32(part.data, crc), parts, 0)


def _contenders(ranked: list[tuple[float, Item]]) -> list[Item]:
    best = min((distance for distance, _ in ranked), default=numpy.inf)
    return [weight for distance, weight in ranked if distance <= _MARGIN * best < numpy.inf]
