"""Collectives by which the ranks agree, so that none is left waiting for one that has failed.

Every rank of the group must call each of these, apart from `rank`, `size` and `for_others`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy
import torch
import torch.distributed as dist

from .errors import CheckpointFixError, typed_like

_Value = TypeVar("_Value")
_MOST_AT_ONCE = 8 << 20  # Numbers, and so 64 MiB of a GPU's memory.


def rank() -> int:
    """A process without a process group is a job of one rank."""
    return dist.get_rank() if dist.is_initialized() else 0


def size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def all_gather_nonempty(value: _Value, group: Any = None) -> list[_Value]:
    """Every rank's value that is not empty. If all are empty, it takes one small all-reduce."""
    values = [value] * size(group)
    if len(values) > 1 and any(all_reduce_flags(bool(value), group=group)):
        dist.all_gather_object(values, value, group)
    return [each for each in values if each]


def all_reduce_flags(*flags: bool, group: Any = None) -> list[int]:
    """For each flag, the number of ranks on which it is set."""
    totals: list[int] = all_reduce_sum(numpy.array(flags, numpy.int64), group).tolist()
    return totals


def all_reduce_highest(*numbers: int) -> list[int]:
    if size() == 1:
        return list(numbers)
    highest = _for_collective(numpy.array(numbers, numpy.int64))
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return highest.tolist()


def all_reduce_sum(numbers: Any, group: Any = None) -> Any:
    """Takes an array, which it may overwrite, and gives one."""
    if size(group) == 1:
        return numbers
    totals = _for_collective(numbers, group)
    dist.all_reduce(totals, group=group)
    return totals.cpu().numpy()


def reduce_sum_to_rank_0(numbers: Any) -> Any:
    """Likewise for a flat array, but the other ranks get None."""
    if size() == 1:
        return numbers
    for start in range(0, len(numbers), _MOST_AT_ONCE):
        part = numbers[start : start + _MOST_AT_ONCE]
        totals = _for_collective(part)
        dist.reduce(totals, dst=0)
        if rank() == 0:
            part[:] = totals.cpu().numpy()
    return numbers if rank() == 0 else None


@contextlib.contextmanager
def failing_together(group: Any = None) -> Iterator[None]:
    """An error on one rank is raised on all. The block must hold no collective."""
    try:
        yield
    except Exception as error:
        all_gather_nonempty(for_others(error), group)
        raise
    failures: list[Any] = all_gather_nonempty(None, group)
    if failures:
        raise failures[0]


def broadcast_from_rank_0(work: Callable[[], _Value]) -> _Value:
    """Rank 0 does the work. Every rank gets its result, or its error."""
    outcome: list[Any] = [(None, CheckpointFixError("rank 0 was interrupted"))]
    try:
        if rank() == 0:
            outcome[0] = work(), None
    except Exception as error:
        outcome[0] = None, for_others(error)
        raise
    finally:
        if size() > 1:
            dist.broadcast_object_list(outcome, src=0)
    result: _Value
    result, failure = outcome[0]
    if failure:
        raise failure
    return result


def for_others(error: Exception) -> CheckpointFixError:
    """Of the same types, so that every rank takes the same `except`."""
    kind = "" if isinstance(error, CheckpointFixError) else f"{type(error).__name__}: "
    return typed_like(CheckpointFixError(f"rank {rank()} failed: {kind}{error}"), error)


def _for_collective(numbers: Any, group: Any = None) -> torch.Tensor:
    return torch.from_numpy(numbers).to(dist.distributed_c10d._get_object_coll_device(group))
