"""Writes the zip archives that `torch.load` reads, without torch."""

import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

from .crc import crc32

Blocks = Iterable[Any]  # Each is a contiguous buffer.

ALIGNMENT = 64
_HEADER = struct.Struct("<4s2xH18xHH")
_ENTRY = struct.Struct("<4s4xH6xLLLHH10xL")
_END64 = struct.Struct("<4sQHH8xQQQQ4s4xQL")  # With its locator.
_END = struct.Struct("<4s4xHHLL2x")
_FLAGS = 0x0808  # The CRC and the size follow the record, and its name is UTF-8.
_IN_EXTRA = 0xFFFFFFFF
_WIDE = _IN_EXTRA  # From here on, a size or a position takes 64 bits.
_CRC_IN_DESCRIPTOR, _CRC_IN_ENTRY = 4, 16
_VERSION = "version", b"3\n"


def write_archive(file: BinaryIO, pickled: bytes, storages: Iterable[Blocks]) -> None:
    """A block at a time."""
    layout = _Layout()
    file.write(layout.opening(pickled))
    for number, blocks in enumerate(storages):
        file.write(layout.begin(f"data/{number}"))
        crc = size = 0
        for block in blocks:
            crc = crc32(block, crc)
            size += file.write(block)
        file.write(layout.end(crc, size))
    file.write(layout.record(*_VERSION) + layout.directory())


class Frame:
    """All that surrounds the storage, in any archive with this pickle and one storage this big."""

    def __init__(self, pickled: bytes, size: int) -> None:
        layout = _Layout()
        self._head = layout.opening(pickled) + layout.begin("data/0")
        earlier_entries = len(layout.entries)
        records = layout.end(0, size) + layout.record(*_VERSION)
        tail = records + layout.directory()
        first, second = _CRC_IN_DESCRIPTOR, len(records) + earlier_entries + _CRC_IN_ENTRY
        self._around_crcs = tail[:first], tail[first + 4 : second], tail[second + 4 :]
        self.length = len(self._head) + size + len(tail)

    def write(self, file: BinaryIO, storage: memoryview) -> None:
        file.write(self._head)
        file.write(storage)
        file.write(crc32(storage).to_bytes(4, "little").join(self._around_crcs))


class _Layout:
    """Gives the parts of an archive in order, and notes where each record is."""

    def __init__(self) -> None:
        self.entries, self._count = b"", 0
        self._name, self._start, self._at = b"", 0, 0

    def opening(self, pickled: bytes) -> bytes:
        return self.record("data.pkl", pickled) + self.record("byteorder", b"little")

    def record(self, name: str, content: bytes) -> bytes:
        return self.begin(name) + content + self.end(crc32(content), len(content))

    def begin(self, name: str) -> bytes:
        self._name, self._start = f"archive/{name}".encode(), self._at
        gap = -(self._at + _HEADER.size + len(self._name) + 4) % ALIGNMENT
        filler = struct.pack("<2sH", b"FB", gap) + bytes(gap)
        header = _HEADER.pack(b"PK\3\4", _FLAGS, len(self._name), len(filler)) + self._name + filler
        self._at += len(header)
        return header

    def end(self, crc: int, size: int) -> bytes:
        wide = [number for number in (size, size, self._start) if number >= _WIDE]
        extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        sizes = _narrowed(size), _narrowed(size), len(self._name), len(extra)
        entry = _ENTRY.pack(b"PK\1\2", _FLAGS, crc, *sizes, _narrowed(self._start))
        self.entries, self._count = self.entries + entry + self._name + extra, self._count + 1
        form = "<4sLQQ" if size >= _WIDE else "<4sLLL"
        self._at += size + struct.calcsize(form)
        return struct.pack(form, b"PK\7\x08", crc, size, size)

    def directory(self) -> bytes:
        count, size, at = self._count, len(self.entries), self._at
        wide = b"PK\6\6", 44, 45, 45, count, count, size, at, b"PK\6\7", at + size, 1
        narrow = b"PK\5\6", *[min(count, 0xFFFF)] * 2, size, _narrowed(at)
        return self.entries + _END64.pack(*wide) + _END.pack(*narrow)


def _narrowed(number: int) -> int:
    return number if number < _WIDE else _IN_EXTRA
