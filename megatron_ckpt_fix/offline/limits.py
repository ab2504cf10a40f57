"""What one input may ask of the reader."""

import contextlib
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

from ..runtime.errors import CheckpointFixError

INDEX_BYTES = 1 << 30
PICKLE_BYTES = 256 << 20  # The gathered random states of 10,000 ranks take 80 MB.
TEXT_BYTES = 64 << 20  # A tracker, a JSON file or run_config.yaml.
DEPTH = 100
DIMENSIONS = 32
EXPANDED_ELEMENTS = 1 << 24  # In a tensor that has more elements than its storage.
_DENSE_BYTES = 16 << 20  # So much of a pickle may be small values, such as a vocabulary's.


class PastLimit(CheckpointFixError):
    """It may be whole, but it is not read."""


def check_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise PastLimit(f"{what} has {size:,} bytes, and the limit is {limit:,}")


def check_file_size(path: Path, limit: int) -> None:
    if path.is_file():
        check_size(path, path.stat().st_size, limit)


def most_values(size: int) -> int:
    """In a pickle of that size. A list of numbers counts as one, and a deep value as several."""
    return 500_000 + min(size, _DENSE_BYTES) // 2


@contextlib.contextmanager
def in_proportion_to(size: int, what: object) -> Iterator[None]:
    """Bounds memory and CPU time while a pickle is read. Only for a worker: a timer kills it.

    Python's unpickler believes the lengths that it is told, and cannot be interrupted.
    """
    allowance = (128 << 20) + 24 * size + 48 * min(size, _DENSE_BYTES)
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
