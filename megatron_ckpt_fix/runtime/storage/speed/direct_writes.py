"""Writes the archive of a plain CPU tensor without `torch.save`, which starts afresh for each."""

import ctypes
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import serialization
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ...disk.zip_writer import ALIGNMENT, Frame
from .torch_code import are_of, calling

_torch: Any = filesystem  # Its private names differ between versions.


class DirectWriter(filesystem.FileSystemWriter):
    """torch's writer, with its own threads, files and copies from the GPU."""

    def _write_data(self, *arguments: Any, **options: Any) -> Any:
        write_data: Any = super()._write_data
        write_files = getattr(filesystem, "_write_files_from_queue", None)
        if not are_of(filesystem, write_data, write_files):
            return write_data(*arguments, **options)
        write_files = calling(write_files, _write_item=writing_directly(_torch._write_item))
        write_data = calling(write_data, _write_files_from_queue=write_files)
        return write_data(self, *arguments, **options)


def direct_if_torchs(writer_class: type) -> type:
    return DirectWriter if writer_class is DirectWriter.__base__ else writer_class


def writing_directly(write_item: Callable[..., Any]) -> Callable[..., Any]:
    """Stands for torch's `_write_item`, which still gets all that is unusual. For one save."""
    if not (are_of(filesystem, write_item) and _saves_as_usual()):
        return write_item
    frames: dict[Any, tuple[Frame, Any]] = {}

    def write(*arguments: Any, **options: Any) -> Any:
        found = _plain_call(*arguments, **options)
        if found is None:
            return write_item(*arguments, **options)
        stream, tensor, item, file_name = found
        kind = tensor.dtype, tensor.shape, tensor.stride()
        if kind not in frames:
            frames[kind] = Frame(_pickled(tensor), tensor.nbytes), ctypes.c_char * tensor.nbytes
        frame, array = frames[kind]
        offset = stream.tell()
        # Not through `numpy()`, after which the job could no longer resize the storage.
        frame.write(stream, memoryview(array.from_address(tensor.data_ptr())).cast("B"))
        stream.flush()  # As torch does. The callers count on it when they sync the file.
        place = _torch._StorageInfo(file_name, offset, frame.length)
        return WriteResult(index=item.index, size_in_bytes=frame.length, storage_data=place)

    return write


def _saves_as_usual() -> bool:
    """Nobody has replaced or configured `torch.save`, or the streams that it writes to."""
    settings = vars(serialization)
    transforms = getattr(filesystem, "_StorageWriterTransforms", None)
    return (
        sys.byteorder == "little"
        and are_of(serialization, torch.save, settings.get("_save"))
        and (transforms is None or are_of(filesystem, transforms.transform_save_stream))
        and settings.get("get_crc32_options", lambda: True)()
        and settings.get("_get_storage_alignment", lambda: ALIGNMENT)() == ALIGNMENT
        and not getattr(settings.get("_serialization_tls"), "skip_data", False)
    )


def _plain_call(*arguments: Any, **options: Any) -> tuple[Any, ...] | None:
    """The stream, tensor, item and file name. Newer versions of torch pass more around them."""
    if arguments and type(arguments[0]) is getattr(filesystem, "_StorageWriterTransforms", None):
        if arguments[0].extensions:
            return None
        arguments = arguments[1:]
    formats = (*arguments[4:], *options.values())
    if len(arguments) < 4 or any(getattr(each, "name", "") != "TORCH_SAVE" for each in formats):
        return None
    stream, tensor, item, _ = arguments[:4]
    is_plain = type(stream) is io.BufferedWriter and item.type is not WriteItemType.BYTE_IO
    return arguments[:4] if is_plain and _is_plain(tensor) else None


def _is_plain(tensor: Any) -> bool:
    """Its pickle follows from its dtype, shape and strides, and it fills its storage."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor))
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
        and tensor.data_ptr() != 0
    )


def _pickled(tensor: torch.Tensor) -> bytes:
    buffer = io.BytesIO()
    _StorageNamer(buffer, protocol=serialization.DEFAULT_PROTOCOL).dump(tensor)
    return buffer.getvalue()


class _StorageNamer(pickle.Pickler):
    """Refers to a tensor's one storage as `torch.load` expects."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):
            typed: Any = value  # Its public methods warn.
            return (
                "storage",
                getattr(torch, typed._pickle_storage_type()),
                "0",
                "cpu",
                typed._size(),
            )
        if isinstance(value, torch.UntypedStorage):
            return "storage", torch.UntypedStorage, "0", "cpu", value.nbytes()
        return None
