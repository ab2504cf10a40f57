"""A `torch_dist` checkpoint on disk. Whatever it hands out has been checked."""

import contextlib
import copy
import errno
import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import sidecar
from .archive import Archive, HeldArchive
from .errors import CheckpointFixError, Damaged, typed_like
from .index import check_chunks, check_files, check_index, file_sizes
from .layout import COMMON, CONFIG, INDEX, is_plain_name


class Stored:
    def __init__(self, folder: Path, cache_index: bool = False) -> None:
        self.folder = folder
        self.cache_index = cache_index
        self._held_index: bytes | None = None
        self.sidecar = sidecar.current(folder)
        self.lacks_sidecar = not self.sidecar and sidecar.is_expected(folder)

    def hold_index(self) -> None:
        """Reads it now, to be parsed when it is needed."""
        if "index" not in vars(self):
            self._held_index = self.read(INDEX)

    @functools.cached_property
    def index(self) -> Any:
        content, self._held_index = self._held_index or self.read(INDEX), None
        parse = _parse_index_once if self.cache_index else _parse_index
        # A copy, since a later save puts its own places into the index that was loaded.
        return copy.copy(parse(content, self.folder / INDEX, bool(self.sidecar)))

    def check_chunks(self, keys: Iterable[Any]) -> None:
        """Only of those tensors, since a flaw in another would not change what is loaded."""
        entries = self.index.state_dict_metadata
        for key in () if self.sidecar else keys:
            if hasattr(entry := entries.get(key), "chunks"):
                check_chunks(key, entry.size, entry.chunks, self.folder / INDEX)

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
        self.check_chunks(self.index.state_dict_metadata)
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
        self._path, self._sidecar, self.name = path, saved, path.name
        with contextlib.ExitStack() as stack:
            self.raw = stack.enter_context(open_file(path))
            self.size = os.fstat(self.raw.fileno()).st_size
            self._digests = saved.digests(path.name, self.size) if saved else set()
            stack.pop_all()

    def archive(self, start: int, end: int) -> Archive:
        return self._checked(Archive(self.raw, end), start)

    def held(self, start: int, end: int, memory: memoryview) -> Archive:
        """The same, in that memory. Only this method is safe in a thread."""
        if start < 0:
            raise Damaged(f"{self._path.with_name(INDEX)} is damaged: it has a negative offset")
        return self._checked(HeldArchive(self.raw, start, end, memory), start)

    def close(self) -> None:
        self.raw.close()

    def _checked(self, archive: Archive, start: int) -> Archive:
        if archive.start != start:
            raise archive.damaged(f"the start is not where {self._path.with_name(INDEX)} has it")
        if self._sidecar and archive.digest not in self._digests:
            raise self._sidecar.foreign(self._path.name)
        return archive


def open_file(path: Path) -> Any:
    if not path.is_file():  # Opening a pipe would wait for ever.
        state, code = ("not a file", errno.EISDIR) if path.exists() else ("missing", errno.ENOENT)
        raise typed_like(Damaged(f"{path} is {state}"), OSError(code, os.strerror(code), str(path)))
    return open(path, "rb", buffering=0)


def check_config(folder: Path) -> None:
    with open_file(folder / CONFIG) as file:
        content = file.read()
    try:
        json.loads(content)["sharded_backend"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        stock = TypeError if isinstance(error, KeyError) else error
        raise typed_like(Damaged(f"{folder / CONFIG} is damaged ({error!r})"), stock) from None
    if found := sidecar.current(folder):
        found.check(CONFIG, sidecar.with_line_end(content))


def _parse_index(content: bytes, path: Path, is_verified: bool) -> Any:
    from .unpickling import load_pickle  # Here, since the rest of this file works without torch.

    try:
        index = load_pickle(content, path)
    except CheckpointFixError:
        raise
    except Exception as error:  # A garbled pickle can raise anything.
        damage = Damaged(f"{path} is damaged, or from a newer release ({error!r})")
        raise typed_like(damage, error) from error
    if not is_verified:
        check_index(index, path)
    return index


_parse_index_once = functools.lru_cache(maxsize=1)(_parse_index)
