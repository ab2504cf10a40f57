"""Spreads work over this machine's cores, and under `torchrun` over the ranks."""

import contextlib
import heapq
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from ..runtime.errors import CheckpointFixError
from .processes import Result, Task, run_shares

Progress = Callable[[str, float], object]  # Takes what is being done, and the part that is done.

TASK_COST = 400_000  # Opening an item takes about as long as checking this many bytes.
_MOST_PROCESSES = 8  # A login node is shared.


class Team:
    def __init__(self, progress: Progress = lambda activity, part: None) -> None:
        self.rank, self.ranks = 0, 1
        self._progress = progress
        self._processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        self._shared_failure: Exception | None = None

    @contextlib.contextmanager
    def with_other_ranks(self) -> Iterator[None]:
        """What fails on one rank then fails on all."""
        if not has_other_ranks():
            yield
            return
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=timedelta(hours=12))
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        cores = len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"])
        self._processes = max(1, min(cores, self._processes))
        try:
            yield
            self._exchange(None)
        except (CheckpointFixError, OSError) as error:
            if error is not self._shared_failure:
                self._exchange(error)
            raise
        finally:
            dist.destroy_process_group()

    def on_every_rank(self, function: Callable[[], Result]) -> Result:
        """If it fails on one, it raises on all."""
        try:
            result = function()
        except (CheckpointFixError, OSError) as error:
            self._exchange(error)
        self._exchange(None)
        return result

    def on_first_rank(self, function: Callable[[], Result]) -> Result:
        """Every rank gets its result, or its failure."""
        own = self.on_every_rank(lambda: None if self.rank else function())
        result: Result = self._exchange(own)[0]
        return result

    def map(
        self,
        activity: str,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        size: Callable[[Task], int] = lambda task: 0,
    ) -> list[Result]:
        """Every rank gets all results, in order. A rank takes neighbours, so it opens few files."""
        costs = [TASK_COST + size(task) for task in tasks]
        total, sums = sum(costs), itertools.accumulate(costs)
        middles = (2 * end - cost for end, cost in zip(sums, costs, strict=True))
        own = [n for n, at in enumerate(middles) if at * self.ranks // (2 * total) == self.rank]
        shares = _balanced(own, costs, self._processes)
        done = [[0, *itertools.accumulate(costs[n] for n in share)] for share in shares]

        def show(positions: list[int]) -> None:
            part = sum(each[at] for each, at in zip(done, positions, strict=True))
            self._progress(activity, part / sum(each[-1] for each in done))

        work = [[tasks[n] for n in share] for share in shares]
        found = self.on_every_rank(lambda: run_shares(function, work, show))
        numbered = dict(zip(itertools.chain(*shares), itertools.chain(*found), strict=True))
        return list(itertools.chain(*self._exchange([numbered[n] for n in own])))

    def in_turn(self, activity: str, tasks: Sequence[Task]) -> Iterator[Task]:
        """Shows the progress of a loop whose tasks must not run at the same time."""
        for done, task in enumerate(tasks):
            self._progress(activity, done / len(tasks))
            yield task

    def _exchange(self, own: Any) -> list[Any]:
        gathered = [own] * self.ranks
        if self.ranks > 1:
            import torch.distributed as dist

            dist.all_gather_object(gathered, own)
        for each in gathered:
            if isinstance(each, Exception):
                self._shared_failure = each
                raise each
        return gathered


def has_other_ranks() -> bool:
    """Not by WORLD_SIZE alone, which a shell inside a job may have inherited."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def isolated(function: Callable[[Task], Result], task: Task) -> Result:
    """In one worker of this rank."""
    return run_shares(function, [[task]], lambda positions: None)[0][0]


def _balanced(numbers: list[int], costs: list[int], processes: int) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(min(processes, len(numbers)))]
    loads = [(0, share) for share in range(len(shares))]
    for number in sorted(numbers, key=costs.__getitem__, reverse=True):
        load, share = loads[0]
        shares[share].append(number)
        heapq.heapreplace(loads, (load + costs[number], share))
    return [sorted(share) for share in shares]
