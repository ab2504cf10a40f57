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


class Stored:
    def __init__(self, folder: Path, cache_index: bool = False) -> None:
        self.folder = folder
        self._cache_index = cache_index
        self.sidecar = sidecar.current(folder)
        self.lacks_sidecar = not self.sidecar and sidecar.is_expected(folder)

    @functools.cached_property
    def index(self) -> Any:
        content = self.read(INDEX)
        parse = _parse_index_once if self._cache_index else _parse_index
        # A copy, since a later save puts its own places into the index that was loaded.
        return copy.copy(parse(content, self.folder / INDEX, bool(self.sidecar)))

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

    @contextlib.contextmanager
    def common(self) -> Iterator[Archive]:
        with contextlib.closing(self.open(COMMON)) as file:
            yield file.archive(0, file.size)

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

    def read(self, name: str) -> bytes:
        with open_file(self.folder / name) as file:
            content: bytes = file.read()
        if self.sidecar:
            self.sidecar.check(name, content)
        return content

    def open(self, name: str) -> "StoredFile":
        if not is_plain_name(name):
            raise Damaged(f"{self.folder / INDEX} is damaged: it names a file outside its folder")
        return StoredFile(self.folder / name, self.sidecar)


class StoredFile:
    """A shard or common.pt, open for reading."""

    def __init__(self, path: Path, saved: sidecar.Sidecar | None) -> None:
        self._path, self._sidecar = path, saved
        with contextlib.ExitStack() as stack:
            self.raw = stack.enter_context(open_file(path))
            self.size = os.fstat(self.raw.fileno()).st_size
            self._digests = saved.digests(path.name, self.size) if saved else set()
            stack.pop_all()

    def archive(self, start: int, end: int) -> Archive:
        archive = Archive(self.raw, end)
        if archive.start != start:
            raise archive.damaged(f"the start is not where {self._path.with_name(INDEX)} has it")
        if self._sidecar and archive.digest not in self._digests:
            raise self._sidecar.foreign(self._path.name)
        return archive

    def close(self) -> None:
        self.raw.close()


def open_file(path: Path) -> Any:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise Damaged(f"{path} is {'not a file' if path.exists() else 'missing'}")
    return open(path, "rb", buffering=0)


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
    from .unpickling import load_pickle  # Here, since the rest of this file works without torch.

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
