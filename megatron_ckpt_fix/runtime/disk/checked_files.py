"""A checkpoint's files, each checked against the sidecar as it is read."""

import contextlib
import errno
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import CheckpointFixError, Damaged, typed_like
from ..paths import CONFIG, INDEX, is_plain_name
from . import remembered, sidecar
from .torch_zip import Archive, HeldArchive, fill, unreadable


class CheckedFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sidecar = sidecar.current(folder)
        self.lacks_sidecar = not self.sidecar and sidecar.is_expected(folder)

    @contextlib.contextmanager
    def archive(self, name: str) -> Iterator[Archive]:
        """Opens a file that one call of `torch.save` wrote."""
        with contextlib.closing(self.open(name)) as file:
            yield file.archive(0, file.size)

    def read(self, name: str) -> bytes:
        with open_file(self.folder / name) as file:
            content: bytes = file.read()
        if self.sidecar:
            self.sidecar.check(name, content)
        return content

    def open(self, name: str) -> "CheckedFile":
        if not is_plain_name(name):
            raise Damaged(f"{self.folder / INDEX} is damaged: it names a file outside its folder")
        return CheckedFile(self.folder / name, self.sidecar)


class CheckedFile:
    """A shard or common.pt, open for reading. Several threads may read from one."""

    def __init__(self, path: Path, saved: sidecar.Sidecar | None) -> None:
        self._path, self._sidecar, self.name = path, saved, path.name
        with contextlib.ExitStack() as stack:
            self.raw = stack.enter_context(open_file(path))
            self.size = os.fstat(self.raw.fileno()).st_size
            self._digests = saved.digests(path.name, self.size) if saved else set()
            stack.pop_all()

    def archive(self, start: int, end: int, destination: memoryview | None = None) -> Archive:
        """With a `destination` that it fits, its tensor's storage is read into that at once."""
        archive = self._checked(Archive(self.raw, end), start)
        if destination:
            archive.keep_only_storage_in(destination)
        return archive

    def held(self, bounds: Sequence[int], memory: memoryview) -> Iterator[Archive]:
        """Reads the items between those positions now, and checks each as it is taken."""
        first, last = bounds[0], bounds[-1]
        if first < 0:
            raise Damaged(f"{self._path.with_name(INDEX)} is damaged: it has a negative offset")
        try:
            fill(self.raw, first, memory[: last - first])
        except (OSError, EOFError) as error:
            raise unreadable(str(self._path), last, error) from error
        return (
            self._checked(HeldArchive(self.raw, end, memory[start - first : end - first]), start)
            for start, end in itertools.pairwise(bounds)
        )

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
        raise _no_file(path)
    return open(path, "rb", buffering=0)


def check_config(folder: Path) -> None:
    if (content := remembered.config(folder)) is None:
        raise _no_file(folder / CONFIG)
    try:
        json.loads(content)["sharded_backend"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        stock = TypeError if isinstance(error, KeyError) else error
        raise typed_like(Damaged(f"{folder / CONFIG} is damaged ({error!r})"), stock) from None
    if found := sidecar.current(folder):
        found.check(CONFIG, sidecar.with_line_end(content))


def _no_file(path: Path) -> CheckpointFixError:
    state, code = ("not a file", errno.EISDIR) if path.exists() else ("missing", errno.ENOENT)
    return typed_like(Damaged(f"{path} is {state}"), OSError(code, os.strerror(code), str(path)))
