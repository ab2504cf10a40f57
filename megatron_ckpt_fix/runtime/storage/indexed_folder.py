"""A `torch_dist` checkpoint on disk with its index. Whatever it hands out has been checked."""

import contextlib
import copy
import functools
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..disk.checked_files import CheckedFolder, check_config, open_file
from ..disk.index import check_chunks, check_files, check_index, file_sizes
from ..disk.index_file import Content
from ..disk.torch_zip import Archive
from ..errors import CheckpointFixError, Damaged, PerhapsNewer, typed_like
from ..garbage import collector_paused
from ..paths import COMMON, INDEX
from .safe_pickle.unpickling import Unpickler

_last_parsed: dict[object, Any] = {}  # For Megatron's `cache_metadata`. It holds one index.


class IndexedFolder(CheckedFolder):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.cache_index = False
        self._held_index: Content | None = None
        self._checked_keys: set[Any] = set()

    def hold_index(self) -> None:
        """Reads it now, to be parsed when it is needed."""
        if "index" not in vars(self):
            self._held_index = self._read_index()

    @functools.cached_property
    def index(self) -> Any:
        content, self._held_index = self._held_index or self._read_index(), None
        key = self.folder, content.summary, bool(self.sidecar)
        index = _last_parsed.get(key) if self.cache_index else None
        if index is None:
            if self.cache_index:
                _last_parsed.clear()
            with collector_paused():
                index = _parse_index(content, self.folder / INDEX, bool(self.sidecar))
            if self.cache_index:
                _last_parsed[key] = index
        # A copy, since a later save puts its own places into the index that was loaded.
        return copy.copy(index)

    def check_chunks(self, keys: Iterable[Any]) -> None:
        """Only of those tensors, since a flaw in another would not change what is loaded."""
        entries = self.index.state_dict_metadata
        for key in () if self.sidecar else keys:
            entry = entries.get(key)
            if hasattr(entry, "chunks") and key not in self._checked_keys:
                check_chunks(key, entry.size, entry.chunks, self.folder / INDEX)
                self._checked_keys.add(key)

    def items(self, keys: Iterable[Any]) -> Iterator[tuple[Any, Archive]]:
        """The archive of each key of the index's `storage_data`, in the order of the files."""
        by_file = defaultdict(list)
        for key in keys:
            place = self.index.storage_data[key]
            by_file[str(place.relative_path)].append((place.offset, place.length, key))
        for name, places in by_file.items():
            with contextlib.closing(self.open(name)) as file:
                for offset, length, key in sorted(places, key=lambda place: place[0]):
                    yield key, file.archive(offset, offset + length)

    def verify(self, budget: int) -> bool:
        """Raises if it is not whole. False if it has more bytes than that, which were not read."""
        check_config(self.folder)
        check_files(self.index, self.folder)
        self.check_chunks(self.index.state_dict_metadata)
        common = [key for key in self.index.storage_data if key.fqn.startswith("common_state/")]
        for _, archive in self.items(common):
            archive.verify()
        if not common:
            with self.archive(COMMON) as archive:
                archive.verify()
        if sum(file_sizes(self.index).values()) > budget:
            return False
        for _, archive in self.items(self.index.storage_data):
            archive.verify()
        return True

    def _read_index(self) -> Content:
        with open_file(self.folder / INDEX) as file:
            content = Content(self.folder / INDEX, file)
        if self.sidecar:
            self.sidecar.check_crc(INDEX, content.summary.size, content.summary.crc)
        return content


def _parse_index(content: Content, path: Path, is_verified: bool) -> Any:
    try:
        index = Unpickler(io.BufferedReader(content, 1 << 16), path).read().value
    except CheckpointFixError:
        raise
    except Exception as error:  # A garbled pickle can raise anything.
        kind = PerhapsNewer if is_verified else Damaged
        damage = kind(f"{path} is damaged, or from a newer release ({error!r})")
        raise typed_like(damage, error) from error
    if not is_verified:
        check_index(index, path)
    return index
