"""Reads and writes torch's pickles without torch. Each name in them is an inert stand-in.

What is read is written back so that it builds the same objects, whatever their classes are.
"""

import functools
import io
import pickle
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...runtime.disk.stand_ins import StandIn, stand_in_for, stands_for_name
from ...runtime.errors import CheckpointFixError, Damaged
from ..limits import in_proportion_to
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint

_PROTOCOL = 2  # That of `torch.save`, and the only one that its weights-only load reads in full.
_START = pickle.PROTO + bytes([_PROTOCOL])


class Storage(NamedTuple):
    """A tensor's bytes, which lie beside the pickle."""

    item: Item | None  # The archive that holds them, if one does yet.
    key: str
    kind: Any  # torch's class.
    device: str
    count: int  # type: ignore[assignment]

    @property
    def record(self) -> str:
        return f"data/{self.key}"


@functools.cache
def named(module: str, name: str) -> type[StandIn]:
    return stand_in_for(module, name)


def instance(module: str, name: str, state: object) -> StandIn:
    """An object that a load makes without calling its `__init__`."""
    made = StandIn.__new__(named(module, name))
    made.state = state
    return made


def load(checkpoint: Checkpoint, item: Item) -> Any:
    """Only for a worker."""
    archive = checkpoint.open(item).archive
    checkpoint.contents(item, archive)  # Refuses what is garbled, or past the limits.
    content = archive.read("data.pkl")
    if not content.startswith(_START):
        raise CheckpointFixError(f"{item} is not pickled as Megatron does it, so it is not changed")
    with in_proportion_to(len(content), item):
        try:
            return _Unpickler(content, item).load()
        except (pickle.UnpicklingError, TypeError, ValueError, AttributeError) as error:
            raise Damaged(f"{item} is damaged: its pickle is garbled ({error})") from None


def dump(value: object, has_shared_parts: bool = True) -> tuple[bytes, list[Storage]]:
    """The pickle, and the storages that it numbers from 0. An iterator of pairs becomes a dict."""
    pickler = _Pickler(has_shared_parts)
    pickler.add(value)
    return bytes(pickler.content + pickle.STOP), list(pickler.storages)


def comparable(value: Any, checkpoint: Checkpoint) -> object:
    """Equal for two values that load alike, in whichever archives they are."""
    if isinstance(value, Storage) and value.item:
        return value.kind, checkpoint.open(value.item).archive.read(value.record)
    if isinstance(value, StandIn):
        parts = value.arguments, value.state, value.members, value.entries
        return type(value), comparable(parts, checkpoint)
    if isinstance(value, dict):
        return {key: comparable(each, checkpoint) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(each, checkpoint) for each in value]
    return value


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, item: Item) -> None:
        super().__init__(io.BytesIO(content), encoding="utf-8")
        self._item = item

    def find_class(self, module: str, name: str) -> Any:
        return named(module, name)

    def persistent_load(self, saved: Any) -> Storage:
        _, kind, key, device, count = saved
        return Storage(self._item, key, kind, device, count)


class _Pickler:
    """Python's own would import each name to see that it exists."""

    def __init__(self, has_shared_parts: bool) -> None:
        self.content = bytearray(_START)
        self.storages: dict[Storage, str] = {}
        self._has_shared_parts = has_shared_parts
        self._memo: dict[object, tuple[bytes, object]] = {}  # It keeps each id in use.

    def add(self, value: Any) -> None:
        kind = type(value)
        if value is None or kind in (int, float, bool):
            self.content += pickle.dumps(value, _PROTOCOL)[len(_START) : -1]
        elif known := self._memo.get(value if kind is str else id(value)):
            self.content += known[0]
        elif kind is str:
            text = value.encode("utf-8", "surrogatepass")
            self.content += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
            self._remember(value, value)
        elif stands_for_name(value):
            self.content += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
            self._remember(id(value), value)
        elif kind is tuple:
            self._add_marked(value, pickle.TUPLE)
        elif kind is Storage:
            key = self.storages.setdefault(value, str(len(self.storages)))
            self.add(("storage", value.kind, key, value.device, value.count))
            self.content += pickle.BINPERSID
        elif kind is list:
            self._add_filled(value, pickle.EMPTY_LIST, members=value)
        elif kind is dict or isinstance(value, Iterator):
            pairs = value.items() if kind is dict else value
            self._add_filled(value, pickle.EMPTY_DICT, entries=pairs)
        elif isinstance(value, StandIn):
            self._add_object(value)
        else:
            raise CheckpointFixError(f"a {kind.__name__} is not pickled as Megatron does it")

    def _add_object(self, value: StandIn) -> None:
        is_called = value.function is not None
        self.add(value.function if is_called else type(value))
        self.add(value.arguments)
        self._add_filled(
            value, pickle.REDUCE if is_called else pickle.NEWOBJ, value.members, value.entries
        )
        if value.state is not None:
            self.add(value.state)
            self.content += pickle.BUILD

    def _add_filled(
        self, value: object, making: bytes, members: Any = (), entries: Any = ()
    ) -> None:
        self.content += making
        if self._has_shared_parts:
            self._remember(id(value), value)
        if members:
            self._add_marked(members, pickle.APPENDS)
        if entries:
            self._add_marked((each for pair in entries for each in pair), pickle.SETITEMS)

    def _add_marked(self, values: Iterable[object], closing: bytes) -> None:
        self.content += pickle.MARK
        for value in values:
            self.add(value)
        self.content += closing

    def _remember(self, key: object, value: object) -> None:
        number = len(self._memo)
        if number < 256:
            put, get, spelt = pickle.BINPUT, pickle.BINGET, bytes([number])
        else:
            put, get, spelt = pickle.LONG_BINPUT, pickle.LONG_BINGET, struct.pack("<I", number)
        self.content += put + spelt
        self._memo[key] = get + spelt, value
