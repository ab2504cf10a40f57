"""Writes the files that hold the tensors and objects. Each file is one worker's task."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy

from ...runtime.disk import sidecar
from ...runtime.disk.boxes import Box
from ...runtime.disk.durable import sync
from ...runtime.disk.zip_writer import Blocks, write_archive
from ...runtime.errors import Damaged
from ...runtime.paths import COMMON
from ..masters.pieces import Piece, PieceReader
from ..reader.arrays import as_numbers, blocks
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.dtypes import DTYPES
from ..workers import TASK_COST, Team
from .archives import tensor_pickle
from .index import Place, Places
from .tensors import NewTensor

_BLOCK_BYTES = 256 << 10
# Enough files for the workers to share and for progress to show, but no swarm of them.
_FILES, _SMALLEST_FILE, _LARGEST_FILE = 32, 32 << 20, 2 << 30


class Rewritten(NamedTuple):
    """An object with a new pickle."""

    pickled: bytes
    storages: list[tuple[Item, str]]  # The records of the input that it numbers from 0.


class _Entry(NamedTuple):
    source: Item  # Where the input has it, or its start.
    key: str
    size: int
    box: Box | None = None  # None for an object.


class _File(NamedTuple):
    name: str
    entries: list[_Entry]

    def __str__(self) -> str:
        return f"the input for {self.name}"


class Contents(NamedTuple):
    tensors: dict[str, NewTensor]
    objects: list[Item]  # They are copied as they are.
    common: Rewritten | None  # None if that is too.


def write_shards(
    checkpoint: Checkpoint, contents: Contents, folder: Path, team: Team
) -> tuple[Places, dict[str, sidecar.Entry]]:
    """Gives what the index and the sidecar must record."""
    files = _divided(checkpoint, contents)
    write = functools.partial(_write_file, checkpoint, contents, folder)
    written = team.map("Converting", write, files, lambda file: sum(map(_cost, file.entries)))
    places, described = Places(), {}
    for file, (ends, description) in zip(files, written, strict=True):
        described[file.name] = description
        for entry, start, end in zip(file.entries, [0, *ends[:-1]], ends, strict=True):
            if file.name != COMMON:
                places[entry.key, entry.box] = Place(file.name, start, end - start)
    # Megatron's check of a key with two grids depends on the order in which the index has them.
    in_order: Places = {(item.key, None): places[item.key, None] for item in contents.objects}
    return in_order | places, described


def _divided(checkpoint: Checkpoint, contents: Contents) -> list[_File]:
    """In the input's order, which is then read from front to back."""
    common, files = checkpoint.common, []
    entries = [_Entry(item, item.key, item.length) for item in contents.objects]
    if common.file == COMMON:
        files.append(_File(COMMON, [_Entry(common, common.key, common.length)]))
    else:
        entries.append(_Entry(common, common.key, common.length))
    for key, tensor in contents.tensors.items():
        for box, pieces in tensor.chunks.items():
            source = pieces[0].chunk if pieces else common
            entries.append(_Entry(source, key, box.size * DTYPES[tensor.dtype].size, box))
    entries.sort(key=lambda entry: entry.source)
    room = min(max(sum(map(_cost, entries)) // _FILES, _SMALLEST_FILE), _LARGEST_FILE)
    shards: list[list[_Entry]] = []
    filled = room
    for entry in entries:
        if filled >= room:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += _cost(entry)
    return files + [_File(f"__{number}_0.distcp", each) for number, each in enumerate(shards)]


def _cost(entry: _Entry) -> int:
    return entry.size + TASK_COST // 10


def _write_file(
    checkpoint: Checkpoint, contents: Contents, folder: Path, task: _File
) -> tuple[list[int], sidecar.Entry]:
    path, reader, ends = folder / task.name, PieceReader(checkpoint), []
    with open(path, "xb", buffering=_BLOCK_BYTES // 4) as file:
        for source, key, _, box in task.entries:
            if box is not None:
                tensor = contents.tensors[key]
                values = _values(checkpoint, reader, tensor.chunks[box], box, tensor.dtype)
                write_archive(file, tensor_pickle(tensor.dtype, box.shape), [values])
            elif source == checkpoint.common and contents.common:
                storages = (_record(checkpoint, *each) for each in contents.common.storages)
                write_archive(file, contents.common.pickled, storages)
            else:
                _copy_archive(checkpoint, source, file)
            ends.append(file.tell())
    sync(path)  # Here, since another machine's sync would not reach this one's cache.
    return ends, sidecar.describe(path)


def _values(
    checkpoint: Checkpoint, reader: PieceReader, pieces: list[Piece], box: Box, dtype: str
) -> Blocks:
    stored = checkpoint.tensors[pieces[0].chunk.key].dtype if pieces else dtype
    for bits in reader.stream(pieces, box):
        for span in blocks(len(bits)):
            block = numpy.ascontiguousarray(bits[span])
            if stored != dtype:
                block = numpy.asarray(as_numbers(block, stored), dtype)
            yield block.view(numpy.uint8).data


def _record(checkpoint: Checkpoint, item: Item, name: str) -> Iterator[memoryview]:
    yield from checkpoint.open(item).archive.stream(name, memoryview(bytearray(_BLOCK_BYTES)))


def _copy_archive(checkpoint: Checkpoint, item: Item, file: BinaryIO) -> None:
    archive, descriptor = checkpoint.open(item)
    archive.verify()
    at, end = item.start, item.start + item.length
    while at < end:
        if not (block := os.pread(descriptor, min(_BLOCK_BYTES, end - at), at)):
            raise Damaged(f"{archive.name} was changed meanwhile")
        at += file.write(block)
