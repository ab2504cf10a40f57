"""The one restricted loader, for plain pickles and for what `torch.save` wrote."""

import enum
import functools
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import kinds, settings
from ...disk.allowlist import GETATTR, NESTING, RESOLVE, dotted_name
from ...disk.pickle_scan import UNSEEN, names_in
from ...disk.stand_ins import stand_in_for, stands_for_name
from ...disk.torch_zip import Archive
from ...errors import CheckpointFixError, Damaged
from ...host_view import host_view
from ...optimizer_names import OPTIMIZERS, class_or_name
from ...trees import reachable
from .quantizer_factories import is_quantizer_factory
from .restoring import Restorer
from .trust import opted_out, refusal, trusted_by_torch, untrusted, warn_of_placeholders

Fetch = Callable[[str], torch.Tensor]  # Gives the checked bytes of the record of that name.


class Garbled(Damaged, pickle.UnpicklingError, EOFError):
    """Also of the types that `torch.load` raises for such a file."""


class MissingPackage(CheckpointFixError, ModuleNotFoundError):
    """A trusted name cannot be imported."""


class _Refused(Exception):
    """Its arguments are the names."""


class Loaded(NamedTuple):
    value: Any
    replaced: set[str]  # The names that got a placeholder.


class Unpickler(pickle.Unpickler):
    """Reads one pickle. It imports and calls trusted names only, and has stand-ins for the rest."""

    def __init__(self, source: Any, where: object) -> None:
        """`source` is the pickle's bytes, or a file that is at its start."""
        self._content = source if isinstance(source, bytes) else b""
        super().__init__(
            io.BytesIO(source) if self._content is source else source, encoding="utf-8"
        )
        self.where = where
        self._stand_ins: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        dotted = dotted_name(module, name)
        if dotted in NESTING and not opted_out():
            return _load_nested
        if (found := trusted_by_torch(dotted)) is not None:
            return found
        if dotted in OPTIMIZERS:
            return class_or_name(dotted)
        if not untrusted([dotted]):
            if "." in name:  # The oldest protocols have no nested names of their own.
                return functools.reduce(getattr, name.split("."), importlib.import_module(module))
            return super().find_class(module, name)
        if dotted == GETATTR:
            return lambda owner, attribute: self._attribute(owner, attribute)
        if dotted == RESOLVE:
            return lambda address: self._resolve(address)
        return self._stand_in(module, name)

    def read(self, placeholders: bool = False) -> Loaded:
        """With `placeholders`, unknown objects among arguments and configs do not stop it."""
        restorer = Restorer()
        try:
            value = self.load()
            if self._stand_ins:
                value = restorer.restore(value, self._stand_ins, placeholders)
        except Exception as error:  # A garbled pickle can raise anything.
            if _is_no_fault_of_the_pickle(error):
                raise
            raise self._explained(error) from error
        finally:  # These are in cycles, which would keep the tensors alive.
            self.memo.clear()
            self._stand_ins.clear()
        if restorer.refused:
            forbidden = restorer.replaced if settings.strict(kinds.TRUST) else set()
            raise refusal(self.where, restorer.refused | forbidden)
        return Loaded(value, restorer.replaced)

    def _stand_in(self, module: str, name: str) -> Any:
        made = self._stand_ins
        made.append(stand_in_for(module, name, lambda stand_in, _: made.append(stand_in)))
        return self._stand_ins[-1]

    def _attribute(self, owner: Any, name: str) -> Any:
        """Pickles spell nested classes, and in some Pythons an enum's members, with `getattr`."""
        if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return getattr(owner, name)
        if not isinstance(owner, type) or name.startswith("__"):
            return self._stand_in("builtins", "getattr")(owner, name)
        if not stands_for_name(owner):
            return self.find_class(owner.__module__, f"{owner.__qualname__}.{name}")
        outer: Any = owner
        self._stand_ins[:] = [each for each in self._stand_ins if each is not outer]
        return self.find_class(outer.module, f"{outer.name}.{name}")

    def _resolve(self, address: str) -> Any:
        module, _, name = address.partition(":")
        if not name:  # No placeholder wrote this.
            return self._stand_in("pkgutil", "resolve_name")(address)
        return self.find_class(module, name)

    def _explained(self, error: Exception) -> CheckpointFixError:
        reason = f"{type(error).__name__}: {str(error)[:200]!a}"
        names = {each.dotted for each in self._stand_ins}
        names |= set(error.args) if isinstance(error, _Refused) else set()
        if isinstance(error, RecursionError):
            return Garbled(f"{self.where} is damaged, or its objects are nested too deeply")
        if isinstance(error, ImportError):
            return MissingPackage(f"{self.where} needs a package that is missing: {error}")
        if names and not isinstance(error, pickle.UnpicklingError | EOFError):
            others = untrusted(names_in(self._content)) - {UNSEEN, GETATTR, RESOLVE}
            return refusal(self.where, names | others)
        if isinstance(error, RuntimeError):  # Such as a device that is absent.
            return CheckpointFixError(f"{self.where} could not be loaded: {error}")
        return Garbled(f"{self.where} is damaged, or from a newer release ({reason})")


class ArchiveUnpickler(Unpickler):
    def __init__(self, archive: Archive, to_cpu: bool, first: Fetch | None, mapped: bool) -> None:
        require_byte_order(archive)
        super().__init__(archive.read("data.pkl"), archive.name)
        self._archive, self._to_cpu, self._first = archive, to_cpu, first
        self._mapping = _map(archive.name) if mapped else None
        self._storages: dict[str, torch.TypedStorage] = {}

    def persistent_load(self, saved: Any) -> torch.TypedStorage:
        _, kind, key, location, _ = saved
        if key not in self._storages:
            size = self._archive.size_of(f"data/{key}")
            if self._mapping is not None:
                data = self._mapping[self._archive.position_of(f"data/{key}") :][:size]
            elif self._first and not self._storages:
                data = self._first(f"data/{key}")
            else:
                data = allocate(size)
                self._archive.read_into(f"data/{key}", host_view(data).data)
            storage: Any = data.untyped_storage()
            if storage.nbytes() != size:
                storage = storage[data.storage_offset() : data.storage_offset() + size]
            self._storages[key] = typed(storage, kind, None if self._to_cpu else location)
        return self._storages[key]


class _OutlineUnpickler(ArchiveUnpickler):
    def persistent_load(self, saved: Any) -> torch.TypedStorage:
        _, kind, key, _, _ = saved
        size = self._archive.size_of(f"data/{key}")
        return typed(
            torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage(), kind, None
        )


def require_byte_order(archive: Archive) -> None:
    order = archive.read("byteorder") if "byteorder" in archive.records else b"little"
    if order != sys.byteorder.encode():
        raise CheckpointFixError(f"{archive.name} is {order!r}-endian, and this machine is not")


def allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def dtype_of(kind: Any) -> torch.dtype:
    """`kind` is the storage class that a pickle names."""
    return torch.uint8 if kind is torch.UntypedStorage else kind.dtype


def typed(storage: Any, kind: Any, location: str | None) -> torch.TypedStorage:
    if location:
        storage = torch.serialization.default_restore_location(storage, location)
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype_of(kind), _internal=True)


def load_pickle(content: bytes, where: object) -> Any:
    return Unpickler(content, where).read().value


def load_archive(
    archive: Archive,
    to_cpu: bool = True,
    first: Fetch | None = None,
    mapped: bool = False,
    placeholders: bool = True,
) -> Any:
    """The first storage comes from `first`. Mapped storages are not read, so not checked.

    Turn `placeholders` off for what is training state throughout, whatever its keys are called.
    """
    loaded = ArchiveUnpickler(archive, to_cpu, first, mapped).read(placeholders)
    warn_of_placeholders(archive.name, loaded.replaced)
    return loaded.value


def load_outline(archive: Archive) -> Any:
    """Its tensors are on the meta device, and their bytes are not read."""
    return _OutlineUnpickler(archive, True, None, False).read().value


def load_quietly(archive: Archive, placeholders: bool) -> Any:
    return ArchiveUnpickler(archive, True, None, False).read(placeholders).value


def extra_states(state: object) -> list[Any]:
    dicts = (node for node in reachable(state, (dict,)) if isinstance(node, dict))
    entries = (entry for each in dicts for entry in each.items() if isinstance(entry[0], str))
    return [value for key, value in entries if str.endswith(key, "_extra_state")]


def names_in_extra_state(value: object) -> set[str]:
    """Transformer Engine keeps a pickle in its `_extra_state`, and later loads that freely."""
    names: set[str] = set()
    for each in reachable(value, (list, tuple)):
        if isinstance(each, io.BytesIO):
            names |= names_in(each.getvalue(), is_quantizer_factory)
        elif isinstance(each, torch.Tensor):
            copy = each.detach().to("cpu", copy=True)  # `numpy` leaves its tensor unresizable.
            content = copy.reshape(-1).view(torch.uint8).numpy().tobytes()
            names |= names_in(content, is_quantizer_factory)
    return names


def _is_no_fault_of_the_pickle(error: Exception) -> bool:
    return isinstance(error, CheckpointFixError | OSError | torch.OutOfMemoryError)


def _map(path: str) -> torch.Tensor:
    return torch.from_file(path, False, os.path.getsize(path), dtype=torch.uint8, device="cpu")


def _load_nested(payload: bytes) -> Any:
    if names := untrusted(names_in(payload)):
        raise _Refused(*names)
    return torch.load(io.BytesIO(payload), weights_only=True)
