"""Plays the ranks of a large job one after another, in a single process.

Only the collectives are replaced. Rank 0 runs once. When it comes to the exchange of parcels, a
forked process runs each other rank up to that point, and hands back what the collectives would
give. In all other collectives, the other ranks have nothing to add.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy
import torch
import torch.distributed as dist
from measuring import forget_peak, peak_megabytes, resident_megabytes

from megatron_ckpt_fix.runtime import joint_save, parcels
from megatron_ckpt_fix.runtime.guard import announcing
from megatron_ckpt_fix.runtime.parcels import Parcel

_Value = TypeVar("_Value")
Prepare = Callable[[int], Callable[[], object]]  # Gives a rank's work.


class Cost(NamedTuple):
    seconds: float  # Of CPU time.
    megabytes: float  # By which the peak of resident memory grows.


class Costs(NamedTuple):
    of_rank_0: Cost
    of_another: Cost
    sent_megabytes: float


class _Stopped(BaseException):
    """The rank has handed over its parcels."""


def simulate(size: int, prepare: Prepare) -> Costs:
    return forked(_Job(size, prepare).run)


def forked(work: Callable[..., _Value], *arguments: Any) -> _Value:
    """In a new process, which finds no memory that earlier work has freed."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(work(*arguments)))
    process.start()
    sender.close()
    result: _Value = receiver.recv()
    process.join()
    return result


class _Job:
    def __init__(self, size: int, prepare: Prepare) -> None:
        self._size, self._prepare, self._rank = size, prepare, 0
        self._results: list[Any] = []  # Of the collectives that rank 0 has been through.
        self._passed = 0
        self._stop: Callable[[Sequence[Parcel]], object] | None = None
        self._of_another, self._sent = Cost(0, 0), 0.0

    def run(self) -> Costs:
        with self._installed():
            return Costs(self._measure(0), self._of_another, self._sent)

    def _measure(self, rank: int) -> Cost:
        work = self._prepare(rank)
        self._rank, self._passed = rank, 0
        forget_peak()
        before, start = resident_megabytes(), time.process_time()
        with contextlib.suppress(_Stopped):
            work()
        return Cost(time.process_time() - start, peak_megabytes() - before)

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        stand_ins: Any = {
            "is_initialized": lambda: True,
            "get_rank": lambda group=None: self._rank,
            "get_world_size": lambda group=None: self._size,
            "all_reduce": self._reduce,
            "reduce": self._reduce,
            "broadcast_object_list": self._broadcast,
        }
        with (
            mock.patch.multiple(dist, **stand_ins),
            mock.patch.object(dist.distributed_c10d, "_get_object_coll_device", lambda _: "cpu"),
            mock.patch.object(joint_save, "reduce_to_rank_0", self._exchange),
            mock.patch.object(announcing, "reduce_to_rank_0", self._exchange),
        ):
            yield

    def _reduce(self, tensor: torch.Tensor, *_: Any, **__: Any) -> None:
        if self._passed == len(self._results):
            self._results.append(tensor.numpy().copy())
        tensor.copy_(torch.from_numpy(self._results[self._passed]))
        self._passed += 1

    def _broadcast(self, objects: list[Any], src: int) -> None:
        if self._rank != src:
            raise _Stopped  # What follows does not depend on the number of ranks.

    def _exchange(self, own: Sequence[Parcel]) -> Any:
        if self._stop:
            self._stop(own)
            raise _Stopped
        if self._rank == 0:
            table, buffer, self._of_another = forked(self._play_others, own)
            self._results += table, buffer
            self._sent = (table.nbytes + buffer.nbytes) / 2**20
        return parcels.reduce_to_rank_0(own)

    def _play_others(self, of_rank_0: Sequence[Parcel]) -> tuple[Any, Any, Cost]:
        given = [of_rank_0]
        self._stop = given.append
        with mock.patch("os.fsync", lambda _: None):
            for rank in range(1, self._size):
                self._rank, self._passed = rank, 0
                with contextlib.suppress(_Stopped):
                    self._prepare(self._rank)()
        self._stop = None
        outlines = [list(map(parcels._outline, each)) for each in zip(*given, strict=True)]
        table = numpy.array(outlines, numpy.int64)
        places = parcels._places_for(table)
        buffer = numpy.zeros(places[-1].end, numpy.uint64)
        for rank, each in enumerate(given):
            self._rank = rank
            for place, parcel in zip(places, each, strict=True):
                place.put(parcel, buffer)
        self._results += table, buffer.view(numpy.int64)
        return table, self._results[-1], self._measure(self._size - 1)
