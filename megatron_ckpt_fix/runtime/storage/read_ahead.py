"""Fetches a load's items with threads, which only read bytes and check their CRCs.

All of torch stays in the caller's thread. A planner is not thread-safe, and a new thread would
lack the caller's device, stream and modes.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy

from ..disk.checked_files import CheckedFile
from ..disk.torch_zip import Archive
from .indexed_folder import IndexedFolder

THREADS = 8
MOST_READS = 2 * THREADS
MOST_BYTES = 512 << 20  # An item of more than half of this is not held, but read in place.
MOST_JOINED = 1 << 20  # Neighbouring items are fetched with one read, up to this many bytes.
_NO_MEMORY = memoryview(b"")


class _Run(NamedTuple):
    """Items that lie end to end in one file."""

    file: str
    keys: list[Any]
    bounds: list[int]  # Where each starts, and where the last ends.


class _Fetch:
    """It is done once, by a thread or by the caller, whichever comes to it first."""

    def __init__(
        self, run: _Run, memory: memoryview, work: Callable[[], Iterable[Archive]]
    ) -> None:
        self.run, self.memory, self._work = run, memory, work
        self._lock = threading.Lock()
        self._archives: Iterable[Archive] | None = None

    def archives(self) -> Iterable[Archive]:
        """If a thread has failed at it, the caller tries again and meets the error itself."""
        with self._lock:
            if self._archives is None:
                self._archives = self._work()
            return self._archives

    def forget(self) -> memoryview:
        """Gives its memory up, which a thread's queue would otherwise keep alive."""
        memory, self.memory, self._archives, self._work = self.memory, _NO_MEMORY, (), tuple
        return memory


def read_ahead(
    stored: IndexedFolder,
    places: Mapping[Any, Any],
    most_bytes: int | None = None,
    destinations: Mapping[Any, memoryview] | None = None,
) -> Generator[tuple[Any, Archive], None, None]:
    """Each key's archive, in the order of the files. It is valid until the next is taken.

    The storage of a key in `destinations` is read straight into that memory, if it fits exactly.
    """
    budget = MOST_BYTES if most_bytes is None else min(most_bytes, MOST_BYTES)
    destinations = destinations or {}
    waiting = _runs(places, min(MOST_JOINED, budget // MOST_READS), destinations)
    window: deque[_Fetch] = deque()
    files: dict[str, CheckedFile] = {}
    spare = _NO_MEMORY  # That of the last run. Fresh pages cost more than the CRC does.
    pool = ThreadPoolExecutor(THREADS, "ckpt-fix-reader")
    try:
        while waiting or window:
            while waiting and len(window) < MOST_READS:
                run = waiting[0]
                length, destination = run.bounds[-1] - run.bounds[0], destinations.get(run.keys[0])
                size = length if 0 < length <= budget // 2 and not destination else 0
                if not size <= len(spare) <= 4 * size:
                    spare = _NO_MEMORY
                if sum(len(each.memory) for each in window) + max(size, len(spare)) > budget:
                    break
                if run.file not in files:
                    files[run.file] = stored.open(run.file)
                window.append(_fetch(waiting.popleft(), files[run.file], spare, size, destination))
                spare = _NO_MEMORY
                with contextlib.suppress(RuntimeError):  # No thread can start, as at exit.
                    pool.submit(window[-1].archives)
            run = window[0].run
            yield from zip(run.keys, window[0].archives(), strict=True)
            spare = window.popleft().forget()
            if not window or window[0].run.file != run.file:
                files.pop(run.file).close()
    finally:
        pool.shutdown(cancel_futures=True)
        for file in files.values():
            file.close()


def _runs(places: Mapping[Any, Any], most_bytes: int, apart: Mapping[Any, Any]) -> deque[_Run]:
    items = [(str(at.relative_path), at.offset, at.length, key) for key, at in places.items()]
    runs: deque[_Run] = deque()
    last = None  # The run that may still grow.
    for file, start, length, key in sorted(items, key=lambda item: item[:2]):
        end, may_join = start + length, length > 0 and not (apart and key in apart)
        if (
            last
            and may_join
            and (last.file, last.bounds[-1]) == (file, start)
            and end - last.bounds[0] <= most_bytes
        ):
            last.keys.append(key)
            last.bounds.append(end)
        else:
            runs.append(_Run(file, [key], [start, end]))
            last = runs[-1] if may_join else None
    return runs


def _fetch(
    run: _Run, file: CheckedFile, spare: memoryview, size: int, destination: memoryview | None
) -> _Fetch:
    start, end = run.bounds[0], run.bounds[-1]
    if not size:
        return _Fetch(run, _NO_MEMORY, lambda: [file.archive(start, end, destination)])
    memory = spare or numpy.empty(size, numpy.uint8).data
    if len(run.keys) == 1:
        return _Fetch(run, memory, lambda: list(file.held(run.bounds, memory)))
    # The caller checks small items itself: threads would only take turns at the interpreter.
    return _Fetch(run, memory, lambda: file.held(run.bounds, memory))
