"""Fetches a load's items with threads, which only read bytes and check their CRCs.

All of torch stays in the caller's thread. A planner is not thread-safe, and a new thread would
lack the caller's device, stream and modes.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy

from ..disk.checked_files import CheckedFile
from ..disk.torch_zip import Archive
from .indexed_folder import IndexedFolder

THREADS = 8
MOST_ITEMS = 2 * THREADS
MOST_BYTES = 512 << 20  # An item of more than half of this is not held, but read in place.
_NO_MEMORY = memoryview(b"")


class _Fetch(NamedTuple):
    key: Any
    file: CheckedFile
    memory: memoryview
    archive: Callable[[], Archive]


def read_ahead(
    stored: IndexedFolder, places: Mapping[Any, Any], most_bytes: int | None = None
) -> Generator[tuple[Any, Archive], None, None]:
    """Each key's archive, in the order of the files. It is valid until the next is taken."""
    waiting = deque(sorted(places, key=lambda k: (str(places[k].relative_path), places[k].offset)))
    budget = MOST_BYTES if most_bytes is None else min(most_bytes, MOST_BYTES)
    window: deque[_Fetch] = deque()
    files: dict[str, CheckedFile] = {}
    spare = _NO_MEMORY  # That of the last item. Fresh pages cost more than the CRC does.
    pool = ThreadPoolExecutor(THREADS, "ckpt-fix-reader")
    try:
        while waiting or window:
            while waiting and len(window) < MOST_ITEMS:
                place = places[waiting[0]]
                size = place.length if 0 < place.length <= budget // 2 else 0
                if not size <= len(spare) <= 4 * size:
                    spare = _NO_MEMORY
                if sum(len(each.memory) for each in window) + max(size, len(spare)) > budget:
                    break
                if (name := str(place.relative_path)) not in files:
                    files[name] = stored.open(name)
                memory, spare = spare or numpy.empty(size, numpy.uint8).data, _NO_MEMORY
                window.append(_start(pool, waiting.popleft(), files[name], place, memory))
            yield window[0].key, window[0].archive()
            file, spare = window[0].file, window.popleft().memory
            if not window or window[0].file is not file:
                files.pop(file.name).close()
    finally:
        pool.shutdown(cancel_futures=True)
        for file in files.values():
            file.close()


def _start(
    pool: ThreadPoolExecutor, key: Any, file: CheckedFile, place: Any, memory: memoryview
) -> _Fetch:
    start, end = place.offset, place.offset + place.length
    if memory:
        # Raised if no thread can start, as at exit. The task may still run, so it keeps its memory.
        with contextlib.suppress(RuntimeError):
            return _Fetch(key, file, memory, pool.submit(file.held, start, end, memory).result)
    return _Fetch(key, file, _NO_MEMORY, functools.partial(file.archive, start, end))
