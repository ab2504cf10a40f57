"""Collectives by which the ranks agree, so that none is left waiting for one that has failed.

Every rank of the group must call each of these, apart from `rank` and `size`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import CheckpointFixError, typed_like

_Value = TypeVar("_Value")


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
    if size(group) == 1:
        return list(map(int, flags))
    device = dist.distributed_c10d._get_object_coll_device(group)
    totals = torch.tensor(flags, dtype=torch.int64, device=device)
    dist.all_reduce(totals, group=group)
    return totals.tolist()


def gather_to_rank_0(value: _Value) -> list[_Value]:
    """Every rank's value on rank 0, and nothing on the others."""
    values = [value] * size() if rank() == 0 else []
    if size() > 1:
        dist.gather_object(value, values or None)
    return values


@contextlib.contextmanager
def failing_together(group: Any = None) -> Iterator[None]:
    """An error on one rank is raised on all. The block must hold no collective."""
    try:
        yield
    except Exception as error:
        all_gather_nonempty(_for_others(error), group)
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
        outcome[0] = None, _for_others(error)
        raise
    finally:
        if size() > 1:
            dist.broadcast_object_list(outcome, src=0)
    result: _Value
    result, failure = outcome[0]
    if failure:
        raise failure
    return result


def _for_others(error: Exception) -> CheckpointFixError:
    """Of the same types, so that every rank takes the same `except`."""
    kind = "" if isinstance(error, CheckpointFixError) else f"{type(error).__name__}: "
    return typed_like(CheckpointFixError(f"rank {rank()} failed: {kind}{error}"), error)
