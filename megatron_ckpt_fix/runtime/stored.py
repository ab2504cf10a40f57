"""A `torch_dist` checkpoint on disk. Whatever it hands out has been checked."""

import contextlib
import copy
import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import sidecar
from .archive import Archive
from .errors import CheckpointFixError, Damaged
from .index import check_files, check_index, file_sizes
from .layout import COMMON, CONFIG, INDEX, is_plain_name
from .unpickling import load_pickle


class Stored:
    def __init__(self, folder: Path, cache_index: bool = False) -> None:
        self.folder = folder
        self._cache_index = cache_index
        self._sidecar = sidecar.current(folder)
        self.lacks_sidecar = not self._sidecar and sidecar.is_expected(folder)

    @functools.cached_property
    def index(self) -> Any:
        content = self._read(INDEX)
        parse = _parse_index_once if self._cache_index else _parse_index
        # A copy, since a later save puts its own places into the index that was loaded.
        return copy.copy(parse(content, self.folder / INDEX, bool(self._sidecar)))

    def items(self, keys: Iterable[Any]) -> Iterator[tuple[Any, Archive]]:
        """The archive of each key of the index's `storage_data`, in the order of the files."""
        by_file = defaultdict(list)
        for key in keys:
            place = self.index.storage_data[key]
            by_file[str(place.relative_path)].append((place.offset, place.length, key))
        for name, places in by_file.items():
            with self._open(name) as (file, _, digests):
                for offset, length, key in sorted(places, key=lambda place: place[0]):
                    yield key, self._archive(name, file, offset, offset + length, digests)

    @contextlib.contextmanager
    def common(self) -> Iterator[Archive]:
        with self._open(COMMON) as (file, size, digests):
            yield self._archive(COMMON, file, 0, size, digests)

    def verify(self, budget: int) -> bool:
        """Raises if it is not whole. False if it has more bytes than that, which were not read."""
        check_config(self.folder)
        check_files(self.index, self.folder)
        if not any(key.startswith("common_state/") for key in self.index.state_dict_metadata):
            with self.common() as archive:
                archive.verify()
        if sum(file_sizes(self.index).values()) > budget:
            return False
        for _, archive in self.items(self.index.storage_data):
            archive.verify()
        return True

    def _read(self, name: str) -> bytes:
        with open_file(self.folder / name) as file:
            content: bytes = file.read()
        if self._sidecar:
            self._sidecar.check(name, content)
        return content

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[Any, int, set[int]]]:
        if not is_plain_name(name):
            raise Damaged(f"{self.folder / INDEX} is damaged: it names a file outside its folder")
        with open_file(self.folder / name) as file:
            size = os.fstat(file.fileno()).st_size
            yield file, size, self._sidecar.digests(name, size) if self._sidecar else set()

    def _archive(self, name: str, file: Any, start: int, end: int, digests: set[int]) -> Archive:
        archive = Archive(file, end)
        if archive.start != start:
            raise archive.damaged(f"the start is not where {self.folder / INDEX} has it")
        if self._sidecar and archive.digest not in digests:
            raise self._sidecar.foreign(name)
        return archive


def open_file(path: Path) -> Any:
    try:
        return open(path, "rb", buffering=0)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None


def check_config(folder: Path) -> None:
    with open_file(folder / CONFIG) as file:
        content = file.read()
    try:
        json.loads(content)["sharded_backend"]
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{folder / CONFIG} is damaged ({error!r})") from None
    if found := sidecar.current(folder):
        found.check(CONFIG, sidecar.with_line_end(content))


def _parse_index(content: bytes, path: Path, is_verified: bool) -> Any:
    try:
        index = load_pickle(content, path)
    except CheckpointFixError:
        raise
    except Exception as error:  # A garbled pickle can raise anything.
        raise Damaged(f"{path} is damaged, or from a newer release ({error!r})") from error
    if not is_verified:
        check_index(index, path)
    return index


_parse_index_once = functools.lru_cache(maxsize=1)(_parse_index)
