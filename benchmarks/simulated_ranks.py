"""Plays the ranks of a large job one after another, in a single process.

Only `torch.distributed` is replaced. A rank is run again for each collective: it gets the results
of the earlier ones, and is stopped once it has given its part of the next.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")


class _Waiting(BaseException):
    """The rank has come to a collective whose result is not known yet."""


class Ranks:
    def __init__(self, size: int) -> None:
        self.size, self.rank = size, 0
        self.results: list[Any] = []  # Of the collectives that all ranks have been through.
        self._passed = 0
        self._pending: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        stand_ins = {
            "is_initialized": lambda: True,
            "get_rank": lambda group=None: self.rank,
            "get_world_size": lambda group=None: self.size,
            "all_reduce": self._reduce,
            "reduce": self._reduce,
            "broadcast_object_list": self._broadcast,
        }
        device = mock.patch.object(
            dist.distributed_c10d, "_get_object_coll_device", lambda _: "cpu"
        )
        with mock.patch.multiple(dist, **stand_ins), device:
            yield

    def play(self, rank: int, work: Callable[[], _Value]) -> _Value:
        self.rank, self._passed = rank, 0
        return work()

    def advance(self, work: Callable[[], object]) -> None:
        """Takes every rank to its next collective, and completes that."""
        for rank in range(self.size):
            with contextlib.suppress(_Waiting):
                self.play(rank, work)
        self.results.append(self._pending)
        self._pending = None

    def _reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, **_: Any) -> None:
        if self._passed < len(self.results):
            tensor.copy_(self._next())
            return
        if self._pending is None:
            self._pending = tensor.clone()
        elif op == dist.ReduceOp.MAX:
            torch.maximum(self._pending, tensor, out=self._pending)
        else:
            self._pending += tensor
        raise _Waiting

    def _broadcast(self, objects: list[Any], src: int) -> None:
        if self.rank == src and self._passed == len(self.results):
            self.results.append(list(objects))
        objects[:] = self._next()

    def _next(self) -> Any:
        self._passed += 1
        return self.results[self._passed - 1]
