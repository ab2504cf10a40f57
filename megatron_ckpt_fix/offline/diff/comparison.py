"""Counts the elements in which two arrays differ, and by how much."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

from ..reader.arrays import BLOCK, Array, as_numbers
from ..reader.dtypes import DTYPES


class Tolerance(NamedTuple):
    absolute: float
    relative: float  # To the second checkpoint's value.


class Tally(NamedTuple):
    compared: int = 0
    differing: int = 0
    max_absolute: float = 0.0  # Infinite where one value is not finite, or the type is not known.
    max_relative: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(
            self.compared + other.compared,
            self.differing + other.differing,
            max(self.max_absolute, other.max_absolute),
            max(self.max_relative, other.max_relative),
        )


def compare_bits(
    one: Array, other: Array, dtypes: tuple[str, str], tolerance: Tolerance | None
) -> Tally:
    """Both have the same shape. If their types differ, both are compared as float32.

    A tolerance is for floats alone: counters and seeds have none.
    """
    tally, is_mixed = Tally(one.size), dtypes[0] != dtypes[1]
    for block in _blocks(one.shape):
        a, b = one[block], other[block]
        if is_mixed:
            a, b = map(_as_float32, (a, b), dtypes)
        if not _are_equal(a, b):
            where, dtype = a != b, "float32" if is_mixed else dtypes[0]
            tally = tally.plus(_measure(a[where], b[where], dtype, tolerance))
    return tally


def _as_float32(bits: Array, dtype: str) -> Array:
    return numpy.asarray(as_numbers(bits, dtype), numpy.float32).view(numpy.uint32)


def _are_equal(one: Array, other: Array) -> bool:
    if one.flags.c_contiguous and other.flags.c_contiguous and one.nbytes % 8 == 0:
        one, other = (each.reshape(-1).view(numpy.uint64) for each in (one, other))
    return bool((one == other).all())


def _measure(one: Array, other: Array, dtype: str, tolerance: Tolerance | None) -> Tally:
    numbers = as_numbers(one, dtype), as_numbers(other, dtype)
    if numbers[0] is None or numbers[1] is None:
        return Tally(0, len(one), math.inf, math.inf)
    with numpy.errstate(all="ignore"):
        kind: Any = numpy.longdouble if "int64" in dtype else numpy.float64
        a, b = numbers[0].astype(kind), numbers[1].astype(kind)
        both_nan = numpy.isnan(a) & numpy.isnan(b)
        gap = numpy.where(both_nan, 0, numpy.where(numpy.isfinite(a - b), abs(a - b), math.inf))
        if tolerance and DTYPES[dtype].not_finite:
            allowed = tolerance.absolute + tolerance.relative * abs(b)
            is_close = numpy.isfinite(gap) & (gap <= allowed)
            gap, b = (each[~(is_close | both_nan)] for each in (gap, b))
        relative = numpy.where(gap == 0, 0, numpy.where(numpy.isinf(gap), math.inf, gap / abs(b)))
    return Tally(0, len(gap), float(gap.max(initial=0)), float(relative.max(initial=0)))


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover the array, each of at most `BLOCK` elements."""
    if math.prod(shape) <= BLOCK:
        yield (None,)
        return
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= BLOCK)
    step = BLOCK // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        yield from ((*outer, slice(at, at + step)) for at in range(0, shape[axis], step))
