"""torch's format from before zips: five pickles, then each storage. It has no checksums."""

import os
import pickle
import sys
from typing import Any

import torch

from ...errors import CheckpointFixError
from ...host_view import host_view
from .trust import warn_of_placeholders
from .unpickling import Garbled, Unpickler, allocate, dtype_of, typed


class _StateUnpickler(Unpickler):
    """Gives tensors whose storages are still to be filled."""

    def __init__(self, file: Any, where: object, to_cpu: bool) -> None:
        start = file.tell()
        self._bytes_left = file.seek(0, os.SEEK_END) - start
        file.seek(start)
        super().__init__(file, where)
        self._to_cpu = to_cpu
        self.storages: dict[str, torch.TypedStorage] = {}

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # A module's class, with a copy of its source.
            return saved[1]
        _, kind, key, location, count, view = saved
        if view is not None:
            raise pickle.UnpicklingError("a view of a storage, as only the first torches wrote")
        if key not in self.storages:
            size = count * dtype_of(kind).itemsize
            self._bytes_left -= size
            if size < 0 or self._bytes_left < 0:
                raise EOFError("its tensors are larger than the file")
            storage = allocate(size).untyped_storage()
            self.storages[key] = typed(storage, kind, None if self._to_cpu else location)
        return self.storages[key]


def load_old_format(file: Any, where: object, to_cpu: bool, placeholders: bool) -> Any:
    if sys.byteorder != "little":
        raise CheckpointFixError(f"{where} is little-endian, and this machine is not")
    _, version, _ = (Unpickler(file, where).read().value for _ in range(3))
    if version != torch.serialization.PROTOCOL_VERSION:
        raise Garbled(f"{where} is damaged: its header is garbled")
    unpickler = _StateUnpickler(file, where, to_cpu)
    loaded, keys = unpickler.read(placeholders), Unpickler(file, where).read().value
    if type(keys) is not list or sorted(keys, key=str) != sorted(unpickler.storages, key=str):
        raise Garbled(f"{where} is damaged: its list of tensors is garbled")
    for key in keys:
        _fill(unpickler.storages[key], file, where)
    warn_of_placeholders(where, loaded.replaced)
    return loaded.value


def _fill(target: torch.TypedStorage, file: Any, where: object) -> None:
    storage = target._untyped_storage
    on_host = storage.device.type == "cpu"
    data = allocate(0).set_(storage) if on_host else allocate(storage.nbytes())
    length, buffer = file.read(8), host_view(data).data
    while buffer and (size := file.readinto(buffer)):
        buffer = buffer[size:]
    if buffer or length != (storage.nbytes() // target.dtype.itemsize).to_bytes(8, "little"):
        raise Garbled(f"{where} is damaged: a tensor is cut short, or its length is garbled")
    if not on_host:
        storage.copy_(data.untyped_storage())
