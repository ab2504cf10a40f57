"""CPU time, peak memory and fsync's wait of a save and a load: stock, and more and more of us.

The variants take turns, in new processes, with the page cache warm. CPU time is that of every rank
and of the writers that it starts, for a GPT's whole state.
"""

import functools
import gc
import logging.handlers
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from measuring import cpu_seconds, forget_peak, peak_megabytes, resident_megabytes

from megatron_ckpt_fix.runtime.settings import DISABLE
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

_SAFETY = "save-overwrites-in-place,checkpoint-read-unchecked,foreign-shard-unnoticed"
_VARIANTS = {"stock": "all", "fixes alone": f"{_SAFETY},guard", "no guard": "guard", "all": ""}
_SIZES = (50, 160, 12), (500, 512, 8)  # Megabytes, the hidden size that gives them, and rounds.


class _Cost(NamedTuple):
    cpu: float
    megabytes: float
    fsync: float


def _measure(scenario: Scenario, folder: Path, is_save: bool) -> _Cost:
    import torch.distributed as dist

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    waited, fsync = multiprocessing.Value("d", 0), os.fsync  # Shared with forked writers.

    def timed_fsync(descriptor: Any) -> None:
        start = time.perf_counter()
        fsync(descriptor)
        with waited.get_lock():
            waited.value += time.perf_counter() - start

    vars(os)["fsync"] = timed_fsync
    log = logging.handlers.BufferingHandler(capacity=10)
    logging.getLogger("megatron_ckpt_fix").addHandler(log)
    job = Job(scenario, seed=1 + is_save)
    if is_save:
        job.train_step(1)
    dist.barrier()
    forget_peak()
    base, start = resident_megabytes(), cpu_seconds()
    if is_save:
        saving.save(job, folder)
    else:
        saving.load(job, folder)
        job.optimizer.zero_grad()
        job.optimizer.prepare_grads()  # The guard does all its work by here.
    cost = _Cost(cpu_seconds() - start, peak_megabytes() - base, waited.value)
    is_guarded = not (is_save or dist.get_rank() or os.environ[DISABLE])
    assert is_guarded == any("resume verified" in record.getMessage() for record in log.buffer)
    return cost


def _report() -> None:
    from megatron_ckpt_fix import status
    from megatron_ckpt_fix.selftest import machine
    from megatron_ckpt_fix.selftest.launch import Launcher

    machine.prepare("fused", False)
    status()
    gc.freeze()
    print(f"| Size | Ranks | | {' | '.join(_VARIANTS)} |")
    for megabytes, hidden, rounds in _SIZES:
        for ranks in (1, 2):
            scenario = Scenario("", "fused", shape=Shape(layers=12, hidden=hidden), dp=ranks)
            costs: dict[tuple[bool, str], list[_Cost]] = {}
            with tempfile.TemporaryDirectory() as scratch:
                launcher, folder = (
                    Launcher("fused", False, Path(scratch), True),
                    Path(scratch, "c"),
                )
                for variant in _in_turn(rounds):
                    for is_save in (True, False):
                        work = functools.partial(_measure, scenario, folder, is_save)
                        cpu, peak, wait = zip(
                            *launcher.run(work, ranks, _VARIANTS[variant], "run"), strict=True
                        )
                        costs.setdefault((is_save, variant), []).append(
                            _Cost(sum(cpu), max(peak), max(wait))
                        )
                    shutil.rmtree(folder)
            for is_save in (True, False):
                cells = [_cell(costs[is_save, v], costs[is_save, "stock"]) for v in _VARIANTS]
                kind = "save" if is_save else "load"
                print(f"| {megabytes} MB | {ranks} | {kind} | {' | '.join(cells)} |", flush=True)


def _in_turn(rounds: int) -> list[str]:
    """Each goes first as often, since a run's cost depends on the run before."""
    names = list(_VARIANTS)
    return [names[(first + n) % len(names)] for first in range(rounds) for n in range(len(names))]


def _cell(costs: list[_Cost], stock: list[_Cost]) -> str:
    median = _Cost(*map(statistics.median, zip(*costs, strict=True)))
    best, stock_best = (
        min(cost.cpu for cost in each) for each in (costs, stock)
    )  # Noise only adds.
    cpu = f"{best:.2f} s" if costs is stock else f"{best / stock_best:.2f}x"
    text = f"{cpu}, +{median.megabytes:.0f} MB"
    return f"{text}, fsync {median.fsync:.2f} s" if median.fsync else text


if __name__ == "__main__":
    if sys.argv[1:]:
        _report()
    else:
        env = os.environ | ENVIRONMENT | {"PYTHONWARNINGS": "ignore"}
        subprocess.run([sys.executable, __file__, "report"], env=env, check=True)
