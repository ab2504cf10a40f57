"""Unpickles without importing or calling anything: each name becomes an inert stand-in."""

import contextlib
import functools
import io
import pickle
from collections.abc import Iterator
from typing import Any

from ...runtime.disk.allowlist import dotted_name
from ...runtime.disk.stand_ins import StandIn, stand_in_for
from ...runtime.errors import CheckpointFixError, Damaged
from ..limits import in_proportion_to

STORAGE = "torch.(storage)"


class _WithAttributes(StandIn):
    """A dict of state becomes its attributes, so that an index can be checked as torch's own is."""

    # Apart from `__dict__`, which is the pickle's.
    __slots__ = ("arguments", "entries", "function", "keywords", "members", "state")
    offset = None  # torch's MetadataIndex leaves this default out of its state.

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.__dict__ = state
        else:
            self.state = state


def name_of(value: object) -> str:
    """That of a stand-in class, or of an instance's class. Empty for anything else."""
    kind = value if isinstance(value, type) else type(value)
    return kind.dotted if issubclass(kind, StandIn) else ""


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, names: set[str]) -> None:
        super().__init__(io.BytesIO(content), encoding="utf-8")
        self._names = names

    def find_class(self, module: str, name: str) -> Any:
        dotted = dotted_name(module, name)
        self._names.add(dotted)
        return tuple if dotted == "torch.Size" else _class_for(module, name)

    def persistent_load(self, saved: object) -> StandIn:
        return _class_for(*STORAGE.split("."))(saved)


@contextlib.contextmanager
def unpickled(content: bytes, where: object) -> Iterator[tuple[Any, set[str]]]:
    """The value, and the names in it. Only for a worker. The block counts as part of the parse."""
    with in_proportion_to(len(content), where):
        try:
            names: set[str] = set()
            yield _Unpickler(content, names).load(), names
        except (CheckpointFixError, MemoryError):
            raise
        except Exception as error:  # A garbled pickle can raise anything.
            reason = f"{type(error).__name__}: {str(error)[:100]}"
            raise Damaged(f"{where} is damaged: its pickle is garbled ({reason})") from None


def memo_of(content: bytes) -> tuple[Any, dict[int, Any]]:
    """The value, and its objects by their numbers in the pickle. For a pickle known to be whole."""
    unpickler = _Unpickler(content, set())
    return unpickler.load(), unpickler.memo.copy()


@functools.cache
def _class_for(module: str, name: str) -> type[StandIn]:
    return stand_in_for(module, name, base=_WithAttributes)
