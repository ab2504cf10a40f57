"""What one input may ask of the reader."""

import contextlib
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

from ..runtime.errors import CheckpointFixError

INDEX_BYTES = 1 << 30
PICKLE_BYTES = 64 << 20
TEXT_BYTES = 64 << 20  # A tracker, a JSON file or run_config.yaml.
DEPTH = 100
VALUES = 500_000  # In one pickle. A list of numbers counts as one, and a deep value as several.
DIMENSIONS = 32
EXPANDED_ELEMENTS = 1 << 24  # In a tensor that has more elements than its storage.


class PastLimit(CheckpointFixError):
    """It may be whole, but it is not read."""


def check_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise PastLimit(f"{what} has {size:,} bytes, and the limit is {limit:,}")


def check_file_size(path: Path, limit: int) -> None:
    if path.is_file():
        check_size(path, path.stat().st_size, limit)


@contextlib.contextmanager
def in_proportion_to(size: int, what: object) -> Iterator[None]:
    """Bounds memory and CPU time while a pickle is read. Only for a worker: a timer kills it.

    Python's unpickler believes the lengths that it is told, and cannot be interrupted.
    """
    allowance = (128 << 20) + 24 * size
    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize() + allowance
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    signal.setitimer(signal.ITIMER_VIRTUAL, 3 + size / 1e6)
    try:
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            resource.setrlimit(resource.RLIMIT_DATA, before)
    except MemoryError:
        raise PastLimit(
            f"{what} is garbled, or needs more memory than the limit of {allowance >> 20:,} MB"
        ) from None
