"""Finds the weights that a bucket's masters belong to. The checkpoint does not record that.

Masters normally round to their weight, so its first elements identify it. Failing that, the weight
may lag by one update, which the moments let us undo.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy

from .arrays import Array, as_numbers, blocks, chunk_bits, flat, rounded
from .buckets import Bucket
from .catalogue import Item
from .facts import Facts, is_number
from .reader import Checkpoint

HEAD = 256
_SMALL = 1 << 16  # Norms and biases can look alike, so these are compared whole.
_LEAST_PART = 16  # A smaller weight might match a part of a parameter by chance.
_MARGIN = 4  # How many times farther, squared, the second best weight must be.


class Match(NamedTuple):
    start: int
    elements: int
    weight: Item | None
    fitting: tuple[int, ...] = ()  # Without a weight: the sizes of those that would have fitted.


def head_of(checkpoint: Checkpoint, weight: Item) -> bytes:
    return bytes(flat(chunk_bits(checkpoint, weight))[:HEAD].tobytes())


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
        self._head_values = functools.cache(self._head_values_of)

    def walk(self, bucket: Bucket) -> list[Match]:
        """Every range of the bucket but its gaps."""
        matches, at, ends = [], 0, set(bucket.ends)
        while at < bucket.size:
            weight, end = None, bucket.end_of_chunk_at(at)
            if at not in bucket.gaps and at not in bucket.possible_gaps:
                room = bucket.room_at(at)
                sizes = sorted((n for n in self._by_size if n <= room), reverse=True)
                whole = [n for n in sizes if at + n in ends]
                # Megatron stores some parameters in parts, such as the halves of a gated MLP.
                parts = [n for n in sizes if at + n not in ends and n >= _LEAST_PART]
                weight = (
                    self._equal(bucket, at, whole + parts)
                    or self._lagging(bucket, at, whole)
                    or self._lagging(bucket, at, parts)
                )
                end = at + weight.elements if weight else end
                fitting = () if weight else (*whole, *(n for n in parts if at + 2 * n in ends))
                matches.append(Match(at, end - at, weight, fitting))
            at = end
        return matches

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

    def _lagging(self, bucket: Bucket, at: int, sizes: list[int]) -> Item | None:
        ranked: list[tuple[float, Item]] = []
        for size in sizes:
            distances = self._distances(bucket, at, self._head_values(size))
            close = numpy.flatnonzero(distances <= _MARGIN * distances.min())
            ranked += [(distances[n], self._by_size[size][n]) for n in close]
        if len(close_ones := _contenders(ranked)) > 1:
            ranked = [(self._whole_distance(bucket, at, weight), weight) for weight in close_ones]
            close_ones = _contenders(ranked)
        return close_ones[0] if len(close_ones) == 1 else None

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

    def _last_update(self, bucket: Bucket, at: int, count: int) -> Array:
        """Roughly, since the stored rate is already the next step's."""
        group = self._facts.groups[0] if self._facts.groups else {}
        settings = [group.get(name) for name in ("lr", "betas.0", "betas.1", "eps", "step")]
        lines = [bucket.states.get(name) for name in ("exp_avg", "exp_avg_sq")]
        moments = [
            line.read(at, count).view(numpy.float32)
            for line in lines
            if line and (line.tensor.dtype, line.tensor.shape) == ("float32", (bucket.size,))
        ]
        if len(moments) < 2 or not all(map(is_number, settings)):
            return numpy.zeros(count, numpy.float32)
        rate, beta1, beta2, eps, step = numpy.array(settings, numpy.float64)
        mean, square = moments[0] / (1 - beta1**step), moments[1] / (1 - beta2**step)
        update: Array = rate * mean / (numpy.sqrt(square) + eps)
        return update.astype(numpy.float32)

    def _rounded(self, bucket: Bucket, at: int, count: int) -> Array:
        return rounded(bucket.masters.read(at, count), self._dtype)

    def _head_values_of(self, size: int) -> Array:
        heads = [self._heads[weight] for weight in self._by_size[size]]
        bits = numpy.frombuffer(b"".join(heads), f"u{len(heads[0]) // min(size, HEAD)}")
        return self._values(bits).reshape(len(heads), -1)

    def _values(self, bits: Array) -> Array:
        return numpy.asarray(as_numbers(bits, self._dtype), numpy.float32)


def _contenders(ranked: list[tuple[float, Item]]) -> list[Item]:
    best = min((distance for distance, _ in ranked), default=numpy.inf)
    return [weight for distance, weight in ranked if distance <= _MARGIN * best < numpy.inf]
