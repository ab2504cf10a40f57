"""The one reader. Its methods that read a pickle are for workers, since a bad one can kill them."""

import dataclasses
import functools
import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...runtime.disk.checked_files import CheckedFile, CheckedFolder, check_config
from ...runtime.disk.index import check_chunks, sizes_within
from ...runtime.disk.pickle_scan import names_in
from ...runtime.disk.torch_zip import Archive
from ...runtime.errors import Damaged
from ...runtime.paths import COMMON, COMMON_KEY, INDEX, TRAIN_STATE
from .. import limits
from .catalogue import Catalogue, Item, Tensor, read_catalogue
from .dtypes import DTYPES
from .leaves import Kind, Leaves, View, flatten
from .pickles import unpickled

_MOST_OPEN_FILES = 64


class Contents(NamedTuple):
    leaves: Leaves
    names: frozenset[str]


class Records(Protocol):
    """What the reader of a tensor's bytes needs. An `Archive` has it, and so has a safetensor."""

    @property
    def records(self) -> Mapping[str, object]: ...

    def position_of(self, name: str) -> int: ...

    def size_of(self, name: str) -> int: ...

    def verify(self, names: Iterable[str]) -> None: ...

    def check_crc(self, name: str, crc: int) -> None: ...


class OpenedChunk(NamedTuple):
    archive: Records
    descriptor: int
    view: View


class Opened(NamedTuple):
    archive: Archive
    descriptor: int


class Checkpoint:
    format = "torch_dist"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored = CheckedFolder(folder)
        check_config(folder)
        self._files: dict[str, CheckedFile] = {}
        self._process = os.getpid()
        self.tensors, self.objects, self.index_names = self._catalogue()
        self._overlong: dict[Item, tuple[int, ...]] = {}  # The sizes that they have on disk.
        for tensor in self.tensors.values():
            self._trim(tensor)
        is_listed = COMMON_KEY in self.objects
        self.common = self.objects.pop(COMMON_KEY) if is_listed else self._whole_file(COMMON)
        has_train_state = (folder / TRAIN_STATE).exists()
        self.train_state = self._whole_file(TRAIN_STATE) if has_train_state else None

    @property
    def pickled_items(self) -> list[Item]:
        return [self.common, *self.objects.values(), *filter(None, [self.train_state])]

    @functools.cached_property
    def items(self) -> list[Item]:
        """In the order of the files."""
        chunks = (chunk for tensor in self.tensors.values() for chunk in tensor.chunks)
        return sorted([*chunks, *self.pickled_items])

    def open(self, item: Item) -> Opened:
        file = self.file(item.file)
        return Opened(file.archive(item.start, item.start + item.length), file.raw.fileno())

    def salvage(self, item: Item) -> Archive:
        """Also from a truncated file, if the item lies before the cut and is this save's."""
        try:
            return self.open(item).archive
        except Damaged:
            saved = self.stored.sidecar
            if not (saved and item.file in saved.files):
                raise
            file = CheckedFile(self.folder / item.file, None)
            archive = file.archive(item.start, item.start + item.length)
            if archive.digest not in saved.digests(item.file, saved.files[item.file]["size"]):
                raise
            return archive

    def file(self, name: str) -> CheckedFile:
        if self._process != os.getpid():  # Else the workers would share each file's position.
            self._files, self._process = {}, os.getpid()
        file = self._files.pop(name, None)
        if file is None:
            is_ours = name != TRAIN_STATE
            file = self.stored.open(name) if is_ours else CheckedFile(self.folder / name, None)
        self._files[name] = file
        if len(self._files) > _MOST_OPEN_FILES:
            self._files.pop(next(iter(self._files))).close()
        return file

    def open_chunk(self, chunk: Item) -> OpenedChunk:
        archive, descriptor = self.open(chunk)
        return OpenedChunk(archive, descriptor, self._view(chunk, archive))

    def _view(self, chunk: Item, archive: Archive) -> View:
        view = read_contents(archive).leaves[()]
        dtype, sizes = self.tensors[chunk.key].dtype, self._overlong.get(chunk, chunk.sizes)
        if isinstance(view, View) and (view.dtype, view.count) == (dtype, math.prod(sizes)):
            if chunk not in self._overlong:
                return view
            if view.shape == sizes:
                return dataclasses.replace(view, shape=chunk.sizes)
        raise archive.damaged(f"the tensor is not the chunk of {chunk.key!r} that is listed")

    def contents(self, item: Item, archive: Archive) -> Contents:
        """Megatron wraps an object in a list, which this takes off."""
        leaves, names = read_contents(archive)
        if "_extra_state" in item.key:
            names |= _nested_names(archive, leaves)
        if item.key != item.file and leaves[()] == Kind("list") and ("1",) not in leaves:
            leaves = {path[1:]: leaf for path, leaf in leaves.items() if path} or leaves
        return Contents(leaves, names)

    def _catalogue(self) -> Catalogue:
        return read_catalogue(self.stored)

    def _trim(self, tensor: Tensor) -> None:
        """Cuts off what lies past the tensor's end, so that no command takes it for state."""
        check_chunks(tensor.key, tensor.shape, tensor.chunks, self.folder / INDEX)
        for number, chunk in enumerate(tensor.chunks):
            if (sizes := sizes_within(tensor.shape, chunk)) != chunk.sizes:
                tensor.chunks[number] = chunk._replace(sizes=sizes)
                self._overlong[tensor.chunks[number]] = chunk.sizes

    def _whole_file(self, name: str) -> Item:
        path = self.folder / name
        return Item(name, 0, path.stat().st_size if path.exists() else 0, name)


def read_contents(archive: Archive) -> Contents:
    limits.check_size(
        f"a pickle in {archive.name}", archive.size_of("data.pkl"), limits.PICKLE_BYTES
    )
    content = archive.read("data.pkl")
    parse = _parse_once if len(content) < 1024 else _parse  # Most chunks have the same pickle.
    contents = parse(content, archive.name)
    for view in contents.leaves.values():
        if isinstance(view, View):
            size = archive.size_of(view.record)
            if view.bytes_needed > size:
                raise archive.damaged(f"a tensor is larger than its record {view.record!r}")
            if view.count > max(size, limits.EXPANDED_ELEMENTS):
                raise limits.PastLimit(f"a tensor in {archive.name} repeats its bytes too often")
    return contents


def with_numbers(archive: Archive, leaves: Leaves) -> Leaves:
    """Puts each tensor of one element's value in its place."""
    return {path: as_number(archive, leaf) for path, leaf in leaves.items()}


def read_small_file(path: Path) -> Leaves:
    """One that `torch.save` wrote, outside the checkpoint."""
    limits.check_file_size(path, limits.PICKLE_BYTES)
    file = CheckedFile(path, None)
    archive = file.archive(0, file.size)
    return with_numbers(archive, read_contents(archive).leaves)


def as_number(archive: Archive, leaf: Any) -> Any:
    if isinstance(leaf, View) and leaf.count == 1 and archive.size_of(leaf.record) <= 1 << 20:
        size, code, *_ = DTYPES[leaf.dtype]
        if code:
            return struct.unpack_from("<" + code, archive.read(leaf.record), leaf.offset * size)[0]
    return leaf


def _parse(content: bytes, where: str) -> Contents:
    with unpickled(content, where) as (value, names):
        return Contents(flatten(value, where, limits.most_values(len(content))), frozenset(names))


_parse_once = functools.lru_cache(maxsize=1024)(_parse)


def _nested_names(archive: Archive, leaves: Leaves) -> set[str]:
    """Transformer Engine keeps a further pickle in its `_extra_state`."""
    names: set[str] = set()
    for leaf in leaves.values():
        if isinstance(leaf, View) and leaf.dtype == "uint8" and leaf.count:
            limits.check_size(archive.name, archive.size_of(leaf.record), limits.PICKLE_BYTES)
            leaf = archive.read(leaf.record)[leaf.offset : leaf.bytes_needed]
        if isinstance(leaf, bytes):
            with limits.in_proportion_to(len(leaf), archive.name):
                names |= names_in(leaf)
    return names
