"""The tests on a block of stored numbers. Each has a fast path for when all is well."""

from typing import NamedTuple

import numpy

from ..reader.arrays import Array, as_numbers, rounded
from ..reader.dtypes import DTYPES

_ENOUGH_VALUES = 4096


class Mismatch(NamedTuple):
    """How master weights differ from the weights that they should round to."""

    elements: int = 0
    squared_error: float = 0.0
    squared_weights: float = 0.0
    has_fractions: bool = False  # Else they may be Transformer Engine's int16 remainders.
    looks_quantised: bool = False

    def plus(self, other: "Mismatch") -> "Mismatch":
        return Mismatch(
            self.elements + other.elements,
            self.squared_error + other.squared_error,
            self.squared_weights + other.squared_weights,
            self.has_fractions or other.has_fractions,
            self.looks_quantised or other.looks_quantised,
        )


def count_bad(bits: Array, dtype: str, is_square: bool) -> tuple[int, int]:
    """How many are not finite, and how many are negative though they are squares."""
    size, _, _, not_finite = DTYPES[dtype]
    if not (not_finite and len(bits)):
        return 0, 0
    sign, highest = 1 << (8 * size - 1), int(bits.max())
    if highest < not_finite:
        return 0, 0
    if (
        not is_square
        and sign <= highest < sign + not_finite
        and bits.view(f"i{size}").max() < not_finite
    ):
        return 0, 0
    is_finite = bits & bits.dtype.type(sign - 1) < not_finite
    negative = numpy.count_nonzero(is_finite & (bits > bits.dtype.type(sign))) if is_square else 0
    return len(bits) - int(numpy.count_nonzero(is_finite)), int(negative)


def mismatch(masters: Array, weights: Array, dtype: str) -> Mismatch:
    if dtype == "bfloat16":
        rest = weights.astype(numpy.uint32)
        rest <<= 16
        rest = numpy.subtract(masters, rest, out=rest).view(numpy.int32)
        if rest.min() >= -0x8000 and rest.max() <= 0x8000:  # Kernels break ties either way.
            return Mismatch()
        differs = (rest < -0x8000) | (rest > 0x8000)
    else:
        differs = rounded(masters, dtype) != weights
        if not differs.any():
            return Mismatch()
    values, stored = masters.view(numpy.float32), numpy.asarray(as_numbers(weights, dtype))
    # A NaN has its own finding, and the two zeros are equal.
    differs &= numpy.isfinite(values) & numpy.isfinite(stored) & (values != stored)
    right, wrong = (each[differs].astype(numpy.float64) for each in (values, stored))
    return Mismatch(
        len(right),
        float(numpy.square(right - wrong).sum()),
        float(numpy.square(wrong).sum()),
        bool((right != right.round()).any()),
        dtype == "bfloat16" and len(right) > 0 and _looks_quantised(weights),
    )


def _looks_quantised(weights: Array) -> bool:
    """Megatron saves FP8 weights as bf16: one scale leaves few values, powers of two few bits."""
    sample = weights[: 4 * _ENOUGH_VALUES]
    if len(sample) < _ENOUGH_VALUES or len(numpy.unique(sample >> 15)) < 2:  # Such as a norm's.
        return False
    return not (sample & 0xF).any() or len(numpy.unique(sample)) <= 256
