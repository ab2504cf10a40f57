"""The one restricted loader, for plain pickles and for what `torch.save` wrote."""

import enum
import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch

from .allowlist import GETATTR, NESTING, OPTIMIZERS, dotted_name
from .archive import Archive
from .errors import CheckpointFixError
from .optimizer_classes import class_or_name
from .pickle_scan import UNSEEN, names_in
from .trust import opted_out, refusal, trusted_by_torch, untrusted

Memory = Callable[[int], torch.Tensor]  # Gives that many bytes to read a storage into.


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        dotted = dotted_name(module, name)
        if dotted in NESTING and not opted_out():
            return _load_nested
        if (found := trusted_by_torch(dotted)) is not None:
            return found
        if dotted in OPTIMIZERS:
            return class_or_name(dotted)
        if not untrusted([dotted]):
            return super().find_class(module, name)
        if dotted == GETATTR:
            return _enum_member
        raise _Refused(dotted)


class _Refused(Exception):
    """Its argument is the name."""


class _ArchiveUnpickler(_Unpickler):
    def __init__(
        self, content: bytes, archive: Archive, to_cpu: bool, memory: Memory | None, mapped: bool
    ) -> None:
        super().__init__(io.BytesIO(content))
        self._archive, self._to_cpu, self._memory = archive, to_cpu, memory
        self._mapping = _map(archive.name) if mapped else None
        self._storages: dict[str, torch.TypedStorage] = {}

    def persistent_load(self, saved: Any) -> torch.TypedStorage:
        _, kind, key, location, _ = saved
        if key not in self._storages:
            size = self._archive.size_of(f"data/{key}")
            if self._mapping is not None:
                data = self._mapping[self._archive.position_of(f"data/{key}") :][:size]
            else:
                data = (self._memory if self._memory and not self._storages else allocate)(size)
                self._archive.read_into(f"data/{key}", data.numpy().data)
            storage: Any = data.untyped_storage()
            if storage.nbytes() != size:
                storage = storage[data.storage_offset() : data.storage_offset() + size]
            if not self._to_cpu:
                storage = torch.serialization.default_restore_location(storage, location)
            dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
            self._storages[key] = torch.TypedStorage(
                wrap_storage=storage, dtype=dtype, _internal=True
            )
        return self._storages[key]


def allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def load_pickle(content: bytes, where: object) -> Any:
    return _load(_Unpickler(io.BytesIO(content)), content, where)


def load_archive(
    archive: Archive, to_cpu: bool = True, memory: Memory | None = None, mapped: bool = False
) -> Any:
    """The first storage goes where `memory` says. Mapped storages are not read, so not checked."""
    order = archive.read("byteorder") if "byteorder" in archive.records else b"little"
    if order != sys.byteorder.encode():
        raise CheckpointFixError(f"{archive.name} is {order!r}-endian, and this machine is not")
    content = archive.read("data.pkl")
    return _load(_ArchiveUnpickler(content, archive, to_cpu, memory, mapped), content, archive.name)


def extra_states(state: object) -> list[Any]:
    found = []
    for key, value in state.items() if isinstance(state, dict) else ():
        found += [value] if str(key).endswith("_extra_state") else extra_states(value)
    return found


def names_in_extra_state(value: object) -> set[str]:
    """Transformer Engine keeps a pickle in its `_extra_state`, and later loads that freely."""
    if isinstance(value, list | tuple):
        return set().union(*map(names_in_extra_state, value))
    if isinstance(value, io.BytesIO):
        return names_in(value.getvalue())
    if isinstance(value, torch.Tensor):
        return names_in(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return set()


def _load(unpickler: _Unpickler, content: bytes, where: object) -> Any:
    try:
        return unpickler.load()
    except _Refused as refused:
        others = untrusted(names_in(content)) - {UNSEEN}  # Those need not be seen to be refused.
        raise refusal(where, others | set(refused.args)) from None
    except ImportError as error:
        raise CheckpointFixError(f"{where} needs a package that is missing: {error}") from error


def _map(path: str) -> torch.Tensor:
    return torch.from_file(path, False, os.path.getsize(path), dtype=torch.uint8, device="cpu")


def _load_nested(payload: bytes) -> Any:
    if names := untrusted(names_in(payload)):
        raise _Refused(*names)
    return torch.load(io.BytesIO(payload), weights_only=True)


def _enum_member(owner: object, name: str) -> Any:
    if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
        return getattr(owner, name)
    raise _Refused(GETATTR)
