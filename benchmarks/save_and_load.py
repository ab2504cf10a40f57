"""CPU time, peak memory and fsync's wait of a save and a load: stock, the fixes alone, and all.

The three take turns, in new processes, with the page cache warm. CPU time is that of every rank
and of the writers that it starts.
"""

import functools
import gc
import multiprocessing
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ckpt_fix.selftest.runner import ENVIRONMENT

_SAFETY = "save-overwrites-in-place,checkpoint-read-unchecked,foreign-shard-unnoticed"
_VARIANTS = {"stock": "all", "fixes alone": _SAFETY, "everything": ""}
_MEGABYTES_AND_ROUNDS = ((50, 21), (500, 12))
_LAYERS, _TENSORS_PER_LAYER = 25, (1.0, 0.5, 0.25, 0.249, 0.0005, 0.0005)  # Their relative sizes.


class _Cost(NamedTuple):
    cpu: float
    megabytes: float
    fsync: float


def _state(megabytes: int) -> dict[str, Any]:
    import torch
    import torch.distributed as dist
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    rank, ranks = dist.get_rank(), dist.get_world_size()
    unit = megabytes * 2**20 / 4 / ranks / _LAYERS / sum(_TENSORS_PER_LAYER)
    state: dict[str, Any] = {"iteration": 1}
    for layer in range(_LAYERS):
        for number, share in enumerate(_TENSORS_PER_LAYER):
            key, data = f"{layer}.{number}", torch.ones(int(unit * share) + 1)
            state[key] = ShardedTensor.from_rank_offsets(key, data, (0, rank, ranks))
    state["random"] = ShardedObject("random", torch.get_rng_state(), (ranks,), (rank,))
    return state


def _cpu() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _resident(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def _measure(megabytes: int, folder: Path, is_save: bool) -> _Cost:
    import torch.distributed as dist
    from megatron.core import dist_checkpointing

    waited, fsync = multiprocessing.Value("d", 0), os.fsync  # Shared with forked writers.

    def timed_fsync(descriptor: Any) -> None:
        start = time.perf_counter()
        fsync(descriptor)
        with waited.get_lock():
            waited.value += time.perf_counter() - start

    vars(os)["fsync"] = timed_fsync
    # A tiny one goes first, so that no lazy import is counted.
    for size, path in ((0, folder / "tiny"), (megabytes, folder / "large")):
        state = _state(size)
        path.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        waited.value, base, start = 0, _resident("VmRSS"), _cpu()
        if is_save:
            dist_checkpointing.save(state, str(path))
        else:
            del state["iteration"]
            dist_checkpointing.load(state, str(path))
        cost = _Cost(_cpu() - start, _resident("VmHWM") - base, waited.value)
    return cost


def _report() -> None:
    from megatron_ckpt_fix import status
    from megatron_ckpt_fix.selftest import machine
    from megatron_ckpt_fix.selftest.launch import Launcher

    machine.prepare("native", False)
    status()
    gc.freeze()
    print(f"| Size | Ranks | | {' | '.join(_VARIANTS)} |")
    for megabytes, rounds in _MEGABYTES_AND_ROUNDS:
        for ranks in (1, 2):
            costs: dict[tuple[bool, str], list[_Cost]] = {}
            with tempfile.TemporaryDirectory() as scratch:
                launcher, folder = (
                    Launcher("native", False, Path(scratch), True),
                    Path(scratch, "c"),
                )
                for variant in _in_turn(rounds):
                    for is_save in (True, False):
                        work = functools.partial(_measure, megabytes, folder, is_save)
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
    return f"{cpu}, +{median.megabytes:.0f} MB" + f", fsync {median.fsync:.2f} s" * bool(
        median.fsync
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        _report()
    else:
        env = os.environ | ENVIRONMENT | {"PYTHONWARNINGS": "ignore"}
        subprocess.run([sys.executable, __file__, "report"], env=env, check=True)
