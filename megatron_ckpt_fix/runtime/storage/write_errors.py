"""Raises a file system's error on every rank, as each type that stock may raise for it."""

import contextlib
import errno
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from ..collectives import all_gather_nonempty, broadcast_from_rank_0, failing_together, rank
from ..errors import CheckpointFixError

_Value = TypeVar("_Value")
Explain = Callable[[str], str]  # Makes the whole message of a problem.
_Failure = tuple[int, int | None, str]  # The rank, the error's number, and its text.


class WriteFailed(CheckpointFixError, OSError, CheckpointException):
    """Stock's is a RuntimeError for common.pt, torch's for a shard, and else an OSError."""

    number: int | None = None
    rank = 0

    @property
    def errno(self) -> int | None:  # type: ignore[override]
        return self.number

    @property
    def failures(self) -> dict[int, Any]:
        return {self.rank: (self, traceback.extract_tb(self.__traceback__))}


class WriteForbidden(WriteFailed, PermissionError):
    pass


@contextlib.contextmanager
def as_write_failure(explain: Explain) -> Iterator[None]:
    """For this rank alone. Whoever calls it tells the others."""
    try:
        yield
    except OSError as error:
        raise _error((rank(), error.errno, str(error)), explain) from error


def write_on_rank_0_and_broadcast(work: Callable[[], _Value], explain: Explain) -> _Value:
    """Every rank gets the result, or the error."""
    result: _Value
    result, failure = broadcast_from_rank_0(lambda: _attempt(work))
    if failure:
        raise _error(failure, explain)
    return result


def write_and_all_gather_errors(work: Callable[[], object], explain: Explain) -> None:
    with failing_together():
        _, failure = _attempt(work)
    if first := next(iter(all_gather_nonempty(failure)), None):
        raise _error(first, explain)


def _attempt(work: Callable[[], object]) -> tuple[Any, _Failure | None]:
    try:
        return work(), None
    except OSError as error:
        return None, (rank(), error.errno, str(error))


def _error(failure: _Failure, explain: Explain) -> WriteFailed:
    where, number, text = failure
    kind: Any = WriteForbidden if number in (errno.EACCES, errno.EPERM) else WriteFailed
    error: WriteFailed = kind(explain(f"on rank {where}, {text}"))
    error.rank, error.number = where, number
    return error
