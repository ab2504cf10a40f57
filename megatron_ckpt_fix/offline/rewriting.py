"""Changes records of a copy in place. Their sizes stay, so the index stays true."""

import contextlib
import mmap
import os
import pickle
import pickletools
import struct
from collections.abc import Iterator
from typing import Any

import numpy
from zlib_ng import zlib_ng

from ..runtime.optimizer_names import OPTIMIZERS
from .amending import with_values
from .masters.links import Link
from .reader.arrays import bits_in, chunk_bits, flat, rounded
from .reader.catalogue import Item
from .reader.checkpoint import Checkpoint
from .reader.leaves import KeyPath, Kind

_CRC_IN_DIRECTORY = 16
_DESCRIPTOR = b"PK\7\x08"  # Follows a record, with its CRC.


def rebuild_weight(checkpoint: Checkpoint, link: Link) -> None:
    view = checkpoint.open_chunk(link.weight).view
    with _rewriting(checkpoint, link.weight, view.record) as record:
        weights = flat(bits_in(numpy.frombuffer(record, numpy.uint8), view))
        for part in link.parts:
            masters = flat(chunk_bits(checkpoint, part.master))
            for source, target in part.blocks():
                weights[target] = rounded(masters[source], view.dtype)


def replace_optimizer_classes(checkpoint: Checkpoint, item: Item) -> list[str]:
    """Each becomes its name, as text. That takes exactly as many bytes as the reference did."""
    archive = checkpoint.open(item).archive
    leaves, names = checkpoint.contents(item, archive)
    classes = names.intersection(OPTIMIZERS)
    classes -= {leaf.name for leaf in leaves.values() if isinstance(leaf, Kind)}  # Instances.
    if not classes:
        return []
    replaced = set()
    with _rewriting(checkpoint, item, "data.pkl") as record:
        for opcode, argument, at in pickletools.genops(archive.read("data.pkl")):
            if opcode.name == "GLOBAL" and (name := str(argument).replace(" ", ".")) in classes:
                text = pickle.SHORT_BINSTRING + bytes([len(name)]) + name.encode()
                record[at : (at or 0) + len(text)] = text
                replaced.add(name)
    return sorted(replaced)


def set_in_common_state(checkpoint: Checkpoint, changes: dict[KeyPath, Any]) -> bool:
    """False, with nothing changed, if the pickle has no room for that."""
    item = checkpoint.common
    archive = checkpoint.open(item).archive
    wrapper = () if item.key == item.file else ("0",)  # Megatron wraps an object in a list.
    content = archive.read("data.pkl")
    amended = with_values(content, {wrapper + at: new for at, new in changes.items()}, archive.name)
    if amended is None or len(amended) > len(content):
        return False
    with _rewriting(checkpoint, item, "data.pkl") as record:
        record[:] = amended.ljust(len(content), pickle.STOP)  # No load reads past the first.
    return True


@contextlib.contextmanager
def _rewriting(checkpoint: Checkpoint, item: Item, name: str) -> Iterator[memoryview]:
    archive = checkpoint.open(item).archive
    at, size = archive.position_of(name), archive.size_of(name)
    skipped = at % mmap.ALLOCATIONGRANULARITY
    with open(checkpoint.folder / item.file, "r+b", buffering=0) as file:
        pages = mmap.mmap(file.fileno(), skipped + size, offset=at - skipped)
        record = memoryview(pages)[skipped:]
        yield record
        pages.flush()
        crc = struct.pack("<L", zlib_ng.crc32(record))
        if any(each.crc for each in archive.records.values()):  # Else it was saved without any.
            entry = archive.directory_start + archive.records[name].entry
            os.pwrite(file.fileno(), crc, entry + _CRC_IN_DIRECTORY)
            if os.pread(file.fileno(), len(_DESCRIPTOR), at + size) == _DESCRIPTOR:
                os.pwrite(file.fileno(), crc, at + size + len(_DESCRIPTOR))
