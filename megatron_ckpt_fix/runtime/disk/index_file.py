"""The bytes of a `.metadata`, which in a large job are hundreds of megabytes."""

import functools
import io
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..paths import COMMON_KEY
from . import remembered
from .crc import crc32

_BLOCK = 32 << 20  # From this size on, malloc gives what is freed back to the system.
_PASSING_BLOCK = 1 << 20  # For bytes that are not kept.
_COMMON = COMMON_KEY.encode()


class Summary(NamedTuple):
    size: int
    crc: int
    lists_common_state: bool


class Content(io.RawIOBase):
    """All of the file. It can be read once, and frees its bytes as the objects take their place."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._blocks: deque[memoryview] = deque()
        self.summary = remembered.recall(path, lambda: _summed(self._kept(file)), afresh=True)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._blocks:
            return 0
        block = self._blocks.popleft()
        count = min(len(block), len(buffer))
        buffer[:count] = block[:count]
        if count < len(block):
            self._blocks.appendleft(block[count:])
        return count

    def _kept(self, file: BinaryIO) -> Iterator[bytes]:
        for block in _blocks_of(file, _BLOCK):
            self._blocks.append(memoryview(block))
            yield block


def summary(path: Path) -> Summary:
    """Of an index that is being loaded, this reads nothing."""

    def read() -> Summary:
        with open(path, "rb", buffering=0) as file:
            return _summed(_blocks_of(file, _PASSING_BLOCK))

    return remembered.recall(path, read)


def _blocks_of(file: BinaryIO, size: int) -> Iterator[bytes]:
    return iter(functools.partial(file.read, size), b"")


def _summed(blocks: Iterable[bytes]) -> Summary:
    size, crc, is_listed, tail = 0, 0, False, b""
    for block in blocks:
        is_listed = is_listed or _COMMON in tail + block[: len(_COMMON)] or _COMMON in block
        size, crc, tail = size + len(block), crc32(block, crc), block[-len(_COMMON) :]
    return Summary(size, crc, is_listed)
