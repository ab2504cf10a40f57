"""What `.metadata` lists, as plain values."""

import functools
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime.disk.checked_files import CheckedFolder
from ...runtime.disk.index import check_index
from ...runtime.paths import INDEX
from .. import limits
from ..workers import isolated
from .leaves import checked_sizes, dtype_named
from .pickles import unpickled


class Item(NamedTuple):
    """One archive in a file: a chunk of a tensor, or an object."""

    file: str
    start: int
    length: int
    key: str
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    def __str__(self) -> str:
        return self.file if self.key == self.file else f"{self.key!r} in {self.file}"


class Tensor(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Item]  # By offsets.

    @property
    def stored_elements(self) -> int:
        return sum(chunk.elements for chunk in self.chunks)

    @property
    def is_complete(self) -> bool:
        return self.stored_elements == math.prod(self.shape)


class Catalogue(NamedTuple):
    tensors: dict[str, Tensor]
    objects: dict[str, Item]
    names: set[str]  # The classes that the index itself names.


def read_catalogue(stored: CheckedFolder) -> Catalogue:
    limits.check_file_size(stored.folder / INDEX, limits.INDEX_BYTES)

    def parse(path: Path) -> Catalogue:
        with unpickled(stored.read(INDEX), path) as (index, names):
            check_index(index, path)
            return Catalogue(*_entries(index), names)

    return isolated(parse, stored.folder / INDEX)


def _entries(index: Any) -> tuple[dict[str, Tensor], dict[str, Item]]:
    places = {(key.fqn, key.offset): place for key, place in index.storage_data.items()}
    shared = functools.lru_cache(maxsize=1 << 16)(checked_sizes)  # Offsets and sizes recur.

    def item(key: str, offsets: Any = None, sizes: Any = ()) -> Item:
        place = places[key, offsets]
        name = sys.intern(place.relative_path)
        start, length = checked_sizes((place.offset, place.length))
        return Item(name, start, length, key, shared(offsets or ()), shared(sizes))

    tensors, objects = {}, {}
    for key, entry in index.state_dict_metadata.items():
        if not isinstance(key, str):
            raise ValueError("a key is not text")
        if not hasattr(entry, "chunks"):
            objects[key] = item(key)
            continue
        shape = checked_sizes(entry.size)
        chunks = sorted((item(key, c.offsets, c.sizes) for c in entry.chunks), key=_offsets)
        tensors[key] = Tensor(key, dtype_named(entry.properties.state[0]), shape, chunks)
    return tensors, objects


def _offsets(chunk: Item) -> tuple[int, ...]:
    return chunk.offsets
