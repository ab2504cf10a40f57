"""Reads the zip archives that `torch.save` writes, and checks each record's CRC-32 as it goes.

torch does not check them. `zipfile` copies each record twice, and cannot find where an archive
starts in a shard, which holds many of them end to end.
"""

import io
import os
import pickle
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import CheckpointFixError, Damaged, typed_like
from .crc import crc32

_END = struct.Struct("<4s8xLL2x")
_END64 = struct.Struct("<4s36xQQ4s16x")  # With its locator.
_ENTRY = struct.Struct("<4s6xH4xLLLHHH8xL")
_HEADER = struct.Struct("<4s22xHH")
_IN_EXTRA = 0xFFFFFFFF
_LARGEST_DIRECTORY = 64 << 20  # That of a million tensors.
_TAIL = 1024  # It holds the whole directory of an item with one tensor.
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

    _first = 0  # No byte before this one can belong to it.

    def __init__(self, file: Any, end: int) -> None:
        self.name = str(getattr(file, "name", "a nested payload"))
        self._file, self._end = file, end
        self.at_hand: dict[str, memoryview] = {}  # The records that are in memory, and checked.
        self._records: dict[str, Record] | None = None
        count = max(min(_TAIL, end - self._first), _END.size)
        tail, stop = self._bytes(end - count, count), count - _END.size
        mark, size, offset = _END.unpack_from(tail, stop)
        if mark != b"PK\5\6":
            raise self.damaged("its zip directory is gone")
        if stop >= _END64.size:
            first, *fields, second = _END64.unpack_from(tail, stop - _END64.size)
            if (first, second) == (b"PK\6\6", b"PK\6\7"):
                stop, (size, offset) = stop - _END64.size, fields
        self.directory_start: int = end - count + stop - size
        self.start: int = self.directory_start - offset
        if size > _LARGEST_DIRECTORY:
            raise self.damaged("its zip directory is garbled")
        self._directory = (
            tail[stop - size : stop] if size <= stop else self._bytes(self.directory_start, size)
        )
        # The directory holds every CRC, so this stands for the content and its place.
        self.digest = crc32(self._directory, self.start & 0xFFFFFFFF)

    @property
    def records(self) -> dict[str, Record]:
        if self._records is None:
            try:
                self._records = _records_in(self._directory)
            except (struct.error, ValueError) as error:
                raise self.damaged(f"its zip directory is garbled ({error})") from None
        return self._records

    def size_of(self, name: str) -> int:
        record = self.records.get(name)
        if record is None or record.size > self._end - self.start:
            raise self.damaged(f"its record {name!r} is gone")
        return record.size

    def read(self, name: str) -> bytes:
        content = self._bytes(self.position_of(name), self.size_of(name))
        self.check_crc(name, crc32(content))
        return content

    def read_into(self, name: str, buffer: memoryview) -> None:
        if name not in self.at_hand:
            self._read(name, (buffer[at : at + _BLOCK] for at in range(0, len(buffer), _BLOCK)))
        elif buffer.nbytes:
            buffer.cast("B")[:] = self.at_hand[name]

    def keep_only_storage_in(self, buffer: memoryview) -> None:
        """Reads it now, if it is of exactly that size."""
        names = self.storages()
        if len(names) == 1 and self.size_of(names[0]) == len(buffer):
            self.read_into(names[0], buffer)
            self.at_hand[names[0]] = buffer

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Reads those records, or all, in constant memory."""
        for name in self.records if names is None else names:
            if name not in self.at_hand:
                size = self.size_of(name)
                block = memoryview(bytearray(min(_BLOCK, size)))
                self._read(name, (block[:left] for left in range(size, 0, -_BLOCK)))

    def stream(self, name: str, block: memoryview) -> Iterator[memoryview]:
        """The record, as much at a time as `block` holds. A bad CRC is raised after the last."""
        if name in self.at_hand:
            yield self.at_hand[name]
            return
        at, crc = self.position_of(name), 0
        for left in range(self.size_of(name), 0, -len(block)):
            self._fill(at, block[:left])
            at, crc = at + len(block), crc32(block[:left], crc)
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
        return _damaged(self.name, self._end, reason)

    def _read(self, name: str, blocks: Iterator[memoryview]) -> None:
        at, crc = self.position_of(name), 0
        for block in blocks:
            self._fill(at, block)
            crc = crc32(block, crc)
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
            fill(self._file, at, buffer)
        except (OSError, EOFError) as error:
            raise unreadable(self.name, self._end, error) from error


class HeldArchive(Archive):
    """One whose bytes have been read into `content`. Its storages are checked at once."""

    def __init__(self, file: Any, end: int, content: memoryview) -> None:
        self._content, self._first = content, end - len(content)
        super().__init__(file, end)
        for name in self.storages():
            record = self._view(self.position_of(name), self.size_of(name))
            self.check_crc(name, crc32(record))
            self.at_hand[name] = record

    def _bytes(self, at: int, size: int) -> bytes:
        return bytes(self._view(at, size))

    def _fill(self, at: int, buffer: memoryview) -> None:
        if buffer.nbytes:
            buffer.cast("B")[:] = self._view(at, buffer.nbytes)

    def _view(self, at: int, size: int) -> memoryview:
        if not self._first <= at <= self._end - size:
            raise self.damaged("it is cut short or garbled")
        return self._content[at - self._first : at - self._first + size]


def fill(file: Any, at: int, buffer: memoryview) -> None:
    """Threads may share an unbuffered file, since its position is not used."""
    if type(file) is io.FileIO:
        while buffer and (count := os.preadv(file.fileno(), [buffer], at)):
            at, buffer = at + count, buffer[count:]
    else:
        file.seek(at)
        while buffer and (count := file.readinto(buffer)):
            buffer = buffer[count:]
    if buffer:
        raise EOFError


def unreadable(name: str, end: int, error: OSError | EOFError) -> CheckpointFixError:
    """For what `fill` has raised in the item that ends at `end`."""
    if isinstance(error, EOFError):
        return _damaged(name, end, "the file is truncated")
    return typed_like(_damaged(name, end, f"it cannot be read ({error})"), error)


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


def _damaged(name: str, end: int, reason: str) -> Damaged:
    return Damaged(f"{name} is damaged: in the item up to byte {end:,}, {reason}")


def _records_in(directory: bytes) -> dict[str, Record]:
    records, at = {}, 0
    while at < len(directory):
        mark, method, crc, stored, size, name_length, extra_length, comment_length, header = (
            _ENTRY.unpack_from(directory, at)
        )
        if mark != b"PK\1\2" or method:
            raise ValueError("not as torch.save writes it")
        extra = at + _ENTRY.size + name_length
        name = directory[at + _ENTRY.size : extra].decode().partition("/")[2]
        if extra_length:
            size, _, header = _widened([size, stored, header], directory, extra)
        records[name] = Record(header, size, crc, at)
        at = extra + extra_length + comment_length
    return records


def _widened(numbers: list[int], directory: bytes, extra: int) -> list[int]:
    """Those that need more than 32 bits are in the entry's extra field."""
    wide = [n for n, number in enumerate(numbers) if number == _IN_EXTRA]
    for count, n in enumerate(wide):
        (numbers[n],) = struct.unpack_from("<Q", directory, extra + 4 + 8 * count)
    return numbers
