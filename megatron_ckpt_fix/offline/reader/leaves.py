"""Flattens an unpickled value into plain leaves, each under its path."""

import math
from dataclasses import dataclass
from typing import Any

from ...runtime.disk.stand_ins import StandIn
from .. import limits
from ..limits import PastLimit
from .dtypes import BY_STORAGE, DTYPES
from .pickles import STORAGE, name_of

KeyPath = tuple[str, ...]
Leaves = dict[KeyPath, Any]

_SCALARS = (type(None), bool, int, float, str, bytes)
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_LONGEST_PLAIN_LIST = 16


@dataclass(frozen=True)
class Kind:
    """Stands at the path of a container or an object, whose parts follow."""

    name: str


@dataclass(frozen=True)
class Symbol:
    """A class, a function or an enum's member."""

    text: str


@dataclass(frozen=True)
class View:
    """A tensor, whose bytes are a record of the archive. It counts in elements."""

    record: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes_needed(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * DTYPES[self.dtype].size if self.count else 0


@dataclass(frozen=True)
class Inline:
    """A numpy array of numbers, whose bytes are in the pickle."""

    code: str
    shape: tuple[int, ...]
    content: bytes


def flatten(value: object, where: object, most_values: int) -> Leaves:
    leaves: Leaves = {}
    enclosing: set[int] = set()
    spent = 0

    def visit(value: Any, path: KeyPath) -> None:
        nonlocal spent
        if len(path) > limits.DEPTH:
            raise PastLimit(f"{where} is nested deeper than the limit of {limits.DEPTH}")
        if (spent := spent + 1 + len(path) // 8) > most_values:
            raise PastLimit(f"{where} holds more values than the limit of {most_values:,}")
        if id(value) in enclosing:
            leaves[path] = Symbol("(an object that encloses it)")
            return
        leaves[path], parts = _split(value)
        enclosing.add(id(value))
        for key, part in parts:
            label = label_of(key)
            while (*path, label) in leaves:  # Such as an attribute and an item of one name.
                label += "'"
            visit(part, (*path, label))
        enclosing.remove(id(value))

    visit(value, ())
    return leaves


def checked_sizes(values: Any) -> tuple[int, ...]:
    """For shapes, offsets and strides."""
    found = tuple(values)
    if len(found) > limits.DIMENSIONS:
        raise PastLimit(f"a tensor has more dimensions than the limit of {limits.DIMENSIONS}")
    for number in found:
        if type(number) is not int or number >> 63:
            raise ValueError("a shape or an offset is out of range")
    return found


def dtype_named(value: object) -> str:
    name = name_of(value).removeprefix("torch.")
    if name not in DTYPES:
        raise PastLimit(f"tensors of the type {name!r} cannot be read")
    return name


def _split(value: Any) -> tuple[object, Any]:
    """The leaf, and the parts with their keys."""
    if isinstance(value, _SCALARS):
        return value, ()
    if isinstance(value, bytearray | memoryview):
        return bytes(value), ()
    if isinstance(value, type):
        return Symbol(name_of(value) or "torch.Size"), ()
    if isinstance(value, StandIn):
        return _split_object(value)
    kind = Kind(type(value).__name__)
    if isinstance(value, dict):
        return kind, value.items()
    if isinstance(value, set | frozenset):
        return kind, enumerate(sorted(value, key=label_of))
    if len(value) > _LONGEST_PLAIN_LIST and set(map(type, value)) in ({int}, {float}):
        return value, ()
    return kind, enumerate(value)


def _split_object(value: StandIn) -> tuple[object, Any]:
    name, arguments = name_of(value).replace("numpy._core", "numpy.core"), value.arguments
    state, members = value.state, value.members or None
    if value.keywords:
        arguments = (*arguments, value.keywords)
    if isinstance(value.function, StandIn):
        name, arguments = "(call)", (value.function, *arguments)
    if name in _TENSORS:
        return _view(*arguments), ()
    if name == "torch._tensor._rebuild_from_type_v2" and name_of(arguments[0]) in _TENSORS:
        return _view(*arguments[2]), ()  # A tensor with attributes, which no load keeps.
    if name.startswith("torch._utils._rebuild_parameter"):
        return _split(arguments[0])
    if name == "_codecs.encode":  # How torch.save spells bytes.
        return arguments[0].encode("latin1"), ()
    if name == "numpy.core.multiarray._reconstruct" and (array := _inline(state)):
        return array, ()
    if name == "builtins.set":
        return _split(set(arguments[0]))
    if name == "builtins.getattr":  # Some Pythons store an enum's member by name.
        return Symbol(".".join(map(label_of, arguments))), ()
    parts = [("(arguments)", arguments or None), ("(state)", state), ("(members)", members)]
    found = [*((key, part) for key, part in parts if part is not None), *vars(value).items()]
    found += value.entries
    if arguments and len(found) == 1 and all(isinstance(each, int | str) for each in arguments):
        return Symbol(f"{name}({', '.join(map(label_of, arguments))})"), ()
    return Kind(name), found


def _view(storage: Any, offset: int, shape: Any, strides: Any, *others: Any) -> View:
    if name_of(storage) != STORAGE or len(shape) != len(strides):
        raise ValueError("a tensor has no storage")
    _, kind, key, *_ = storage.arguments[0]
    dtype = BY_STORAGE.get(name_of(kind)) or dtype_named(others[2] if others[2:] else kind)
    return View(
        "data/" + key,
        dtype,
        checked_sizes([offset])[0],
        checked_sizes(shape),
        checked_sizes(strides),
    )


def _inline(state: Any) -> Inline | None:
    _, shape, dtype, is_transposed, content = state
    code = dtype.arguments[0]
    if is_transposed or code not in ("f2", "f4", "f8", *(k + n for k in "iu" for n in "1248")):
        return None
    data = _split(content)[0]
    if not isinstance(data, bytes) or len(data) != math.prod(checked_sizes(shape)) * int(code[1]):
        return None
    return Inline(code, checked_sizes(shape), data) if dtype.state[1] != ">" else None


def label_of(key: Any) -> str:
    """How a key is spelt in a path."""
    if isinstance(key, tuple):
        return f"({', '.join(map(label_of, key))})"
    if isinstance(key, StandIn):
        return name_of(key) + label_of(key.arguments)
    return repr(key) if isinstance(key, str) and key.isdigit() else name_of(key) or str(key)
