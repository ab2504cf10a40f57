"""Writes the zip archives that `torch.load` reads, a block at a time."""

import functools
import math
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

from zlib_ng import zlib_ng

from ..reader.dtypes import DTYPES
from .pickling import Storage, dump, named

Blocks = Iterable[Any]  # Each is a contiguous buffer.

_HEADER = struct.Struct("<4s2xH18xHH")
_ENTRY = struct.Struct("<4s4xH6xLLLHH10xL")
_END64 = struct.Struct("<4sQHH8xQQQQ4s4xQL")  # With its locator.
_END = struct.Struct("<4s4xHHLL2x")
_FLAGS = 0x0808  # The CRC and the size follow the record, and its name is UTF-8.
_ALIGNMENT = 64
_IN_EXTRA = 0xFFFFFFFF
_WIDE = _IN_EXTRA  # From here on, a size or a position takes 64 bits.


def write_archive(file: BinaryIO, pickled: bytes, storages: Iterable[Blocks]) -> None:
    records: list[tuple[str, Blocks]] = [("data.pkl", [pickled]), ("byteorder", [b"little"])]
    records += [(f"data/{number}", blocks) for number, blocks in enumerate(storages)]
    records.append(("version", [b"3\n"]))
    directory, at = b"", 0
    for name, blocks in records:
        entry, length = _write_record(file, f"archive/{name}".encode(), blocks, at)
        directory, at = directory + entry, at + length
    count, size = len(records), len(directory)
    wide = b"PK\6\6", 44, 45, 45, count, count, size, at, b"PK\6\7", at + size, 1
    narrow = b"PK\5\6", *[min(count, 0xFFFF)] * 2, size, _narrowed(at)
    file.write(directory + _END64.pack(*wide) + _END.pack(*narrow))


@functools.lru_cache(maxsize=1024)
def tensor_pickle(dtype: str, shape: tuple[int, ...]) -> bytes:
    """For an archive whose one storage holds the tensor in row order."""
    count, known = math.prod(shape), DTYPES[dtype]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    layout = 0, shape, strides, False, named("collections", "OrderedDict")()
    if known.storage:
        typed = Storage(None, "0", named("torch", f"{known.storage}Storage"), "cpu", count)
        return dump(named("torch._utils", "_rebuild_tensor_v2")(typed, *layout))[0]
    raw = Storage(None, "0", named("torch.storage", "UntypedStorage"), "cpu", count * known.size)
    return dump(named("torch._utils", "_rebuild_tensor_v3")(raw, *layout, named("torch", dtype)))[0]


def _write_record(file: BinaryIO, name: bytes, blocks: Blocks, at: int) -> tuple[bytes, int]:
    """Gives its entry for the directory, and the number of bytes written."""
    gap = -(at + _HEADER.size + len(name) + 4) % _ALIGNMENT
    filler = struct.pack("<2sH", b"FB", gap) + bytes(gap)
    length = file.write(_HEADER.pack(b"PK\3\4", _FLAGS, len(name), len(filler)) + name + filler)
    crc = size = 0
    for block in blocks:
        crc = zlib_ng.crc32(block, crc)
        size += file.write(block)
    descriptor = struct.pack("<4sLQQ" if size >= _WIDE else "<4sLLL", b"PK\7\x08", crc, size, size)
    length += size + file.write(descriptor)
    wide = [number for number in (size, size, at) if number >= _WIDE]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    sizes = _narrowed(size), _narrowed(size), len(name), len(extra)
    return _ENTRY.pack(b"PK\1\2", _FLAGS, crc, *sizes, _narrowed(at)) + name + extra, length


def _narrowed(number: int) -> int:
    return number if number < _WIDE else _IN_EXTRA
