"""Reads the zip archives that `torch.save` writes, and checks each record's CRC-32 as it goes.

torch does not check them. `zipfile` copies each record twice, and cannot find where an archive
starts in a shard, which holds many of them end to end.
"""

import functools
import os
import pickle
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import Damaged, typed_like

_END = struct.Struct("<4s8xLL2x")
_END64 = struct.Struct("<4s36xQQ4s16x")  # With its locator.
_ENTRY = struct.Struct("<4s6xH4xLLLHHH8xL")
_HEADER = struct.Struct("<4s22xHH")
_IN_EXTRA = 0xFFFFFFFF
_LARGEST_DIRECTORY = 64 << 20  # That of a million tensors.
_BLOCK = 256 << 10  # Small enough to be still in the cache when its CRC is taken.
_OLD_MAGIC = 0x1950A86A20F9469CFC6C  # torch's format from before zips starts with it, as a pickle.
_OLD_STARTS = tuple(pickle.dumps(_OLD_MAGIC, n) for n in range(pickle.HIGHEST_PROTOCOL + 1))
NESTED_START = pickle.dumps(_OLD_MAGIC, protocol=2)  # As a pickled tensor holds its storage.


class Record(NamedTuple):
    header: int
    size: int
    crc: int
    entry: int  # Where the directory lists it.


class Archive:
    """The archive that ends at byte `end` of a binary file."""

    def __init__(self, file: Any, end: int) -> None:
        self.name = str(getattr(file, "name", "a nested payload"))
        self._file, self._end = file, end
        mark, size, offset = _END.unpack(self._bytes(end - _END.size, _END.size))
        if mark != b"PK\5\6":
            raise self.damaged("its zip directory is gone")
        stop = end - _END.size
        if stop >= _END64.size:
            first, *fields, second = _END64.unpack(self._bytes(stop - _END64.size, _END64.size))
            if (first, second) == (b"PK\6\6", b"PK\6\7"):
                stop, (size, offset) = stop - _END64.size, fields
        self.start: int = stop - size - offset
        if size > _LARGEST_DIRECTORY:
            raise self.damaged("its zip directory is garbled")
        self.directory_start: int = stop - size
        self._directory = self._bytes(stop - size, size)
        # The directory holds every CRC, so this stands for the content and its place.
        self.digest = zlib.crc32(self._directory, self.start & 0xFFFFFFFF)

    @functools.cached_property
    def records(self) -> dict[str, Record]:
        try:
            return dict(_entries(self._directory))
        except (struct.error, ValueError) as error:
            raise self.damaged(f"its zip directory is garbled ({error})") from None

    def size_of(self, name: str) -> int:
        record = self.records.get(name)
        if record is None or record.size > self._end - self.start:
            raise self.damaged(f"its record {name!r} is gone")
        return record.size

    def read(self, name: str) -> bytes:
        buffer = bytearray(self.size_of(name))
        self.read_into(name, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, name: str, buffer: memoryview) -> None:
        self._read(name, (buffer[at : at + _BLOCK] for at in range(0, len(buffer), _BLOCK)))

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Reads those records, or all, in constant memory."""
        for name in self.records if names is None else names:
            size = self.size_of(name)
            block = memoryview(bytearray(min(_BLOCK, size)))
            self._read(name, (block[:left] for left in range(size, 0, -_BLOCK)))

    def stream(self, name: str, block: memoryview) -> Iterator[memoryview]:
        """The record, as much at a time as `block` holds. A bad CRC is raised after the last."""
        at, crc = self.position_of(name), 0
        for left in range(self.size_of(name), 0, -len(block)):
            self._fill(at, block[:left])
            at, crc = at + len(block), zlib.crc32(block[:left], crc)
            yield block[:left]
        self.check_crc(name, crc)

    def storages(self) -> list[str]:
        return [name for name in self.records if name.startswith("data/")]

    def position_of(self, name: str) -> int:
        """Where the record's bytes start in the file."""
        size = self.size_of(name)
        at = self.start + self.records[name].header
        mark, name_length, extra_length = _HEADER.unpack(self._bytes(at, _HEADER.size))
        if mark != b"PK\3\4":
            raise self.damaged(f"the header of {name!r} is gone")
        at += _HEADER.size + int(name_length + extra_length)
        if at + size > self._end:
            raise self.damaged(f"{name!r} runs past the end")
        return at

    def check_crc(self, name: str, crc: int) -> None:
        # torch.serialization.set_crc32_options(False) leaves them all zero.
        if crc != self.records[name].crc and any(each.crc for each in self.records.values()):
            raise self.damaged(f"{name!r} fails its CRC-32")

    def damaged(self, reason: str) -> Damaged:
        return Damaged(f"{self.name} is damaged: in the item up to byte {self._end:,}, {reason}")

    def _read(self, name: str, blocks: Iterator[memoryview]) -> None:
        at, crc = self.position_of(name), 0
        for block in blocks:
            self._fill(at, block)
            crc = zlib.crc32(block, crc)
            at += len(block)
        self.check_crc(name, crc)

    def _bytes(self, at: int, size: int) -> bytes:
        if not 0 <= at <= self._end - size:
            raise self.damaged("it is cut short or garbled")
        buffer = bytearray(size)
        self._fill(at, memoryview(buffer))
        return bytes(buffer)

    def _fill(self, at: int, buffer: memoryview) -> None:
        try:
            self._file.seek(at)
            while buffer and (count := self._file.readinto(buffer)):
                buffer = buffer[count:]
        except OSError as error:
            raise typed_like(self.damaged(f"it cannot be read ({error})"), error) from error
        if buffer:
            raise self.damaged("the file is truncated")


class HeldArchive(Archive):
    """Read whole, and its storages checked. Several threads may each make one from one file."""

    def __init__(self, file: Any, start: int, end: int, memory: memoryview) -> None:
        self.name, self._first, self._end = str(file.name), start, end
        self._content = memory[: end - start]
        self._fetch(file.fileno())
        super().__init__(file, end)
        self._checked = set(self.storages())
        for name in self._checked:
            self.check_crc(name, zlib.crc32(self._view(self.position_of(name), self.size_of(name))))

    def read_into(self, name: str, buffer: memoryview) -> None:
        if name in self._checked:
            self._fill(self.position_of(name), buffer)
        else:
            super().read_into(name, buffer)

    def verify(self, names: Iterable[str] | None = None) -> None:
        super().verify(set(self.records if names is None else names) - self._checked)

    def stream(self, name: str, block: memoryview) -> Iterator[memoryview]:
        if name not in self._checked:
            return super().stream(name, block)
        return iter([self._view(self.position_of(name), self.size_of(name))])

    def _fetch(self, descriptor: int) -> None:
        left = self._content
        try:
            while left and (count := os.preadv(descriptor, [left], self._end - len(left))):
                left = left[count:]
        except OSError as error:
            raise typed_like(self.damaged(f"it cannot be read ({error})"), error) from error
        if left:
            raise self.damaged("the file is truncated")

    def _fill(self, at: int, buffer: memoryview) -> None:
        if buffer.nbytes:
            buffer.cast("B")[:] = self._view(at, buffer.nbytes)

    def _view(self, at: int, size: int) -> memoryview:
        if not self._first <= at <= self._end - size:
            raise self.damaged("it is cut short or garbled")
        return self._content[at - self._first :][:size]


def whole_archive(file: Any, name: str = "") -> Archive:
    """Opens a file that one call of `torch.save` wrote. Errors call it `name`, if that is given."""
    archive = Archive(file, file.seek(0, os.SEEK_END))
    archive.name = name or archive.name
    return archive


def is_old_format(file: Any) -> bool:
    """Whether `torch.save` wrote it in its format from before zips, which has no checksums."""
    start = file.tell()
    head = file.read(max(map(len, _OLD_STARTS)))
    file.seek(start)
    return bool(head.startswith(_OLD_STARTS))


def archives(file: Any, size: int) -> Iterator[Archive]:
    """Those of a shard, from the last to the first."""
    while size > 0:
        archive = Archive(file, size)
        if archive.start < 0:
            raise archive.damaged("it starts before the file does")
        yield archive
        size = archive.start


def _entries(directory: bytes) -> Iterator[tuple[str, Record]]:
    at = 0
    while at < len(directory):
        mark, method, crc, stored, size, *lengths, header = _ENTRY.unpack_from(directory, at)
        if mark != b"PK\1\2" or method:
            raise ValueError("not as torch.save writes it")
        extra = at + _ENTRY.size + lengths[0]
        name = directory[at + _ENTRY.size : extra].decode().partition("/")[2]
        numbers = [size, stored, header]
        wide = [n for n in range(3) if numbers[n] == _IN_EXTRA] if lengths[1] else []
        for count, n in enumerate(wide):
            (numbers[n],) = struct.unpack_from("<Q", directory, extra + 4 + 8 * count)
        yield name, Record(numbers[2], numbers[0], crc, at)
        at += _ENTRY.size + sum(lengths)
