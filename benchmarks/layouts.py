"""What the map adds to a save, and what a load through it costs beside stock's way to reshard.

Each figure of a load is that of the rank for which it is worst, but CPU time is that of all ranks.
"""

import dataclasses
import functools
import gc
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from measuring import bytes_read, cpu_seconds, forget_peak, peak_megabytes, resident_megabytes

from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import FULLY, Scenario, Shape

_LARGE = Shape(layers=12, hidden=512, gated=True)
_PAIRS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({"tp": 2}, {"tp": 2}),
    ({"tp": 2}, {"pp": 2}),
    ({"pp": 2}, {"dp": 2}),
    ({"tp": 2, "dp": 2}, {"dp": 4}),
    ({"dp": 2}, {"tp": 2}),
]


class _Cost(NamedTuple):
    cpu: float
    read: float  # Over the bytes of weights and optimizer state that the rank keeps.
    peak: float  # Over its live state, which includes the gradients.


def _jobs(scenario: Scenario, folder: Path) -> Any:
    """A tiny one goes first, so that what is set up only once does not count."""
    from megatron.core import parallel_state

    from megatron_ckpt_fix.selftest.job import Job

    for name, shape in ("tiny", Shape(gated=True)), ("large", scenario.shape):
        parallel_state.destroy_model_parallel()
        gc.collect()
        base = resident_megabytes()
        yield Job(dataclasses.replace(scenario, shape=shape), seed=1), folder / name, base


def _save(scenario: Scenario, folder: Path) -> None:
    from megatron_ckpt_fix.selftest import saving

    for job, checkpoint, _ in _jobs(scenario, folder):
        job.train_step(1)
        saving.save(job, checkpoint)


def _load(scenario: Scenario, folder: Path) -> _Cost:
    from megatron_ckpt_fix.runtime.optimizer_view import slots_of
    from megatron_ckpt_fix.selftest import saving

    for job, checkpoint, base in _jobs(scenario, folder):
        forget_peak()
        cpu, read = cpu_seconds(), bytes_read()
        saving.load(job, checkpoint, random=False)
        cpu, read, peak = cpu_seconds() - cpu, bytes_read() - read, peak_megabytes() - base
    weights = sum(param.numel() for param in job.gpt.parameters())
    slots = slots_of(job.optimizer.chained_optimizers[0])
    kept = 2 * weights + 3 * sum(slot.state["exp_avg"].nbytes for slot in slots)
    return _Cost(cpu, read / kept, peak * 2**20 / (kept + 4 * weights))


def _share_of_map(scenario: Scenario, folder: Path) -> float:
    """On one rank, which therefore makes and writes a map. The wait for its fsync counts too."""
    from megatron_ckpt_fix.runtime.storage import sealing
    from megatron_ckpt_fix.runtime.storage.resharding.live_maps import note_buckets
    from megatron_ckpt_fix.runtime.storage.resharding.saving import attach_maps
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    def write_map() -> None:
        note_buckets(job.optimizer.chained_optimizers[0], state["optimizer"], state["model"])
        attach_maps(state, folder)
        files = sealing._attachments.pop(str(folder))
        sealing._write_attached(folder, files)

    job = Job(scenario, seed=1)
    job.train_step(1)
    state = saving._sharded_state(job, saving._content_metadata(scenario), False, True)
    whole = functools.partial(saving.save, job, folder / "saved")
    of_map, of_save = (min(timeit.repeat(each, number=1, repeat=5)) for each in (write_map, whole))
    return of_map / of_save


def _report() -> None:
    from megatron_ckpt_fix.selftest import machine
    from megatron_ckpt_fix.selftest.launch import Launcher

    def run(work: Callable[..., Any], disable: str, **options: Any) -> list[Any]:
        scenario = Scenario("", "fused", **{"shape": _LARGE, **options})
        bound = functools.partial(work, scenario, Path(scratch))
        launcher = Launcher("fused", False, Path(scratch), fork=True, timeout=600)
        return launcher.run(bound, scenario.ranks, disable, "run")

    machine.prepare("fused", False)
    for hidden in 160, _LARGE.hidden:
        with tempfile.TemporaryDirectory() as scratch:
            (share,) = run(_share_of_map, "", shape=dataclasses.replace(_LARGE, hidden=hidden))
        print(f"With a hidden size of {hidden}, the map takes {share:.1%} of a save.", flush=True)
    print("| Saved on | Loaded on | Read | Peak | CPU time |")
    for saved, loading in _PAIRS:
        costs = []
        for disable, format in ("all", FULLY), ("", "dp_reshardable"):
            with tempfile.TemporaryDirectory() as scratch:
                run(_save, disable, format=format, **saved)
                rounds = [run(_load, disable, format=format, **loading) for _ in range(3)]
            cpu = min(sum(cost.cpu for cost in ranks) for ranks in rounds)
            costs.append(_Cost(cpu, *(max(cost[n] for cost in rounds[-1]) for n in (1, 2))))
        stock, ours = costs
        names = [", ".join(f"{k.upper()} {n}" for k, n in on.items()) for on in (saved, loading)]
        figures = [f"{stock[n]:.2f} → {ours[n]:.2f}" for n in (1, 2)]
        print(f"| {' | '.join(names + figures)} | {ours.cpu / stock.cpu:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        _report()
    else:
        # Freed tensors then go back to the system at once, so that resident memory follows them.
        quiet = {"MALLOC_MMAP_THRESHOLD_": "16384", "PYTHONWARNINGS": "ignore"}
        env = os.environ | ENVIRONMENT | quiet
        subprocess.run([sys.executable, __file__, "report"], env=env, check=True)
