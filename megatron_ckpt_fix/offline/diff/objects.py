"""Compares two pickled objects, value by value."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from ..reader.arrays import Array, bits_in, record_bytes
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint, Opened, as_number
from ..reader.leaves import Inline, KeyPath, Kind, Symbol, View
from .comparison import Tally, Tolerance, compare_bits

_LONGEST_TEXT = 80


class Difference(NamedTuple):
    key: str
    a: str | None  # What each side holds, or None if it lacks the key.
    b: str | None
    tally: Tally | None = None  # If they can be compared element by element.


class Pair(NamedTuple):
    key: str
    a: Item
    b: Item

    def __str__(self) -> str:
        return str(self.a)


class Compared(NamedTuple):
    values: int
    differences: list[Difference]
    skipped: set[str]  # What `skips` has answered.


def compare_objects(
    first: Checkpoint,
    second: Checkpoint,
    tolerance: Tolerance | None,
    skips: Callable[[str], str],
    pair: Pair,
) -> Compared:
    opened = first.open(pair.a), second.open(pair.b)
    one = first.contents(pair.a, opened[0].archive).leaves
    other = second.contents(pair.b, opened[1].archive).leaves
    values, differences, skipped = 0, [], set()
    settled: set[KeyPath] = set()  # Whose parts need no line of their own.
    for path in one | other:
        key = ".".join([pair.key, *path])
        if path and path[:-1] in settled:
            settled.add(path)
        elif reason := skips(key):
            skipped.add(reason)
            settled.add(path)
        elif path not in one or path not in other:
            a, b = (_describe(each[path]) if path in each else None for each in (one, other))
            differences.append(Difference(key, a, b))
            settled.add(path)
        else:
            values += 1
            if found := _difference(key, (one[path], other[path]), opened, tolerance):
                differences.append(found)
                if not (isinstance(one[path], Kind) and isinstance(other[path], Kind)):
                    settled.add(path)
    return Compared(values, differences, skipped)


def _difference(
    key: str, leaves: tuple[Any, Any], opened: tuple[Opened, Opened], tolerance: Tolerance | None
) -> Difference | None:
    a, b = leaves
    if type(a) is not type(b):
        return Difference(key, _describe(a), _describe(b))
    is_float = isinstance(a[0] if isinstance(a, list | tuple) else a, float)  # 0.0 == -0.0.
    if not (isinstance(a, View) or is_float) and a == b:
        return None
    one, other = map(_as_array, leaves, opened)
    if not (one and other and (one[0].shape, one[1]) == (other[0].shape, other[1])):
        return Difference(key, _describe(a), _describe(b))
    tally = compare_bits(one[0], other[0], (one[1], other[1]), tolerance)
    if not tally.differing:
        return None
    a, b = (as_number(side.archive, leaf) for side, leaf in zip(opened, leaves, strict=True))
    return Difference(key, _describe(a), _describe(b), tally)


def _as_array(leaf: Any, opened: Opened) -> tuple[Array, str] | None:
    """The bits, and their type."""
    if isinstance(leaf, View):
        return bits_in(record_bytes(opened, leaf.record), leaf).reshape(leaf.shape), leaf.dtype
    if isinstance(leaf, Inline):
        bits = numpy.frombuffer(leaf.content, f"u{leaf.code[1]}")
        return bits.reshape(leaf.shape), numpy.dtype(leaf.code).name
    numbers = leaf if isinstance(leaf, list | tuple) else [leaf]
    code, dtype = {int: ("q", "int64"), float: ("d", "float64")}.get(type(numbers[0]), ("", ""))
    try:
        content = struct.pack(f"<{len(numbers)}{code}", *numbers)
    except struct.error:
        return None
    return numpy.frombuffer(content, numpy.uint64), dtype


def _describe(leaf: Any) -> str:
    if isinstance(leaf, View):
        return f"{leaf.dtype} {list(leaf.shape)}"
    if isinstance(leaf, Inline):
        return f"numpy {numpy.dtype(leaf.code).name} {list(leaf.shape)}"
    if isinstance(leaf, list | tuple):
        return f"{type(leaf).__name__} of {len(leaf):,} numbers"
    if isinstance(leaf, int) and leaf.bit_length() > 256:
        return f"an integer of {leaf.bit_length():,} bits"
    if isinstance(leaf, Kind | Symbol):
        text = leaf.name if isinstance(leaf, Kind) else leaf.text
    else:
        text = repr(leaf[: 2 * _LONGEST_TEXT] if isinstance(leaf, str | bytes) else leaf)
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."
