"""What a whole save and a whole load cost with every fix on, beside stock. See docs/speed.md.

The variants take turns, in new processes, with the page cache warm.
"""

import argparse
import contextlib
import cProfile
import functools
import gc
import logging.handlers
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from measuring import family_cpu_seconds, forget_peak, peak_megabytes, resident_megabytes

from megatron_ckpt_fix.runtime.settings import DISABLE
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

_SAVE, _BLOCKED, _LOAD = "save", "asynchronous save blocks", "load"
_COPYING = "asynchronous save blocks, if stock copies as from a GPU"
_INNER = "SAVE_AND_LOAD_PREPARED"


def _scenario(model: str, ranks: int) -> Scenario:
    if model == "large":
        return Scenario("", "fused", shape=Shape(layers=2, hidden=1024, gated=True), dp=ranks)
    # An expert has two halves of its first layer, and its second: 16 * 64 * 3 shards. As in real
    # models, the hidden size is the longest axis, which decides how many pairs torch compares.
    shape = Shape(layers=16, hidden=96, ffn=32, gated=True)
    return Scenario("", "fused", shape=shape, dp=ranks, experts=True, expert_count=64)


class _Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float


@dataclass
class _Meter:
    """Adds up the parts that it is given, by kind."""

    profiles: Path | None
    costs: dict[str, _Cost] = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        import torch.distributed as dist

        from megatron_ckpt_fix.selftest import cpu_device

        profile = (
            cProfile.Profile() if self.profiles and kind not in (*self.costs, _COPYING) else None
        )
        dist.barrier()
        forget_peak()
        # The writers of an asynchronous save do not hold up training.
        cpu_clock = time.process_time if kind in (_BLOCKED, _COPYING) else family_cpu_seconds
        with cpu_device.stepping_aside(), profile or contextlib.nullcontext():
            base, cpu, wall = resident_megabytes(), cpu_clock(), time.perf_counter()
            yield
            _let_due_collection_run()
            wall, cpu = time.perf_counter() - wall, cpu_clock() - cpu
        for each in (kind, _COPYING) if kind == _BLOCKED else (kind,):
            before = self.costs.get(each, _Cost(0, 0, 0))
            peak = max(before.megabytes, peak_megabytes() - base)
            self.costs[each] = _Cost(before.cpu + cpu, before.wall + wall, peak)
        if profile and self.profiles:
            variant = os.environ[DISABLE] or "none"
            name = f"{kind.split()[0]}-disabled-{variant}-rank{dist.get_rank()}.prof"
            profile.dump_stats(self.profiles / name)


def _let_due_collection_run() -> None:
    """One that a fix has postponed counts too. Python starts it when enough objects are new."""
    _new: list[list[None]] = [[] for _ in range(2 * gc.get_threshold()[0])]


def _save(
    scenario: Scenario, folder: Path, asynchronous: bool, profiles: Path | None
) -> dict[str, _Cost]:
    from megatron.core import dist_checkpointing

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job, meter = Job(scenario, seed=1), _Meter(profiles)
    job.train_step(1)
    # A job saves many times, and only its first save starts the helper processes.
    rank = int(os.environ["RANK"])
    small = dist_checkpointing.mapping.ShardedObject("small", 0, (scenario.ranks,), (rank,))
    dist_checkpointing.save({"small": small}, str(folder / "small"))
    gc.collect()
    with meter.timing(_SAVE):
        saving.save(job, folder / "whole")
    if asynchronous:
        _save_asynchronously(job, folder / "asynchronous", meter)
    return meter.costs


def _save_asynchronously(job: Any, folder: Path, meter: _Meter) -> None:
    """Training waits while the save is started, and again while it is finalized."""
    from megatron.core import dist_checkpointing

    from megatron_ckpt_fix.runtime.storage.host_copies import copy_host_tensors
    from megatron_ckpt_fix.selftest import saving

    queue_class, choice = saving.asynchronous_saving()
    queue, content = queue_class(persistent=False), saving._content_metadata(job.scenario)
    gc.collect()
    with meter.timing(_BLOCKED):
        state = saving._sharded_state(job, dict(content), False, True)
        request = dist_checkpointing.save(
            state, str(folder), async_sharded_save=True, content_metadata=content, **choice
        )
    # Stock copies a GPU's tensors, but some writers do not copy the stand-in's. A fix does.
    if os.environ[DISABLE] == "all":
        with meter.timing(_COPYING):
            copy_host_tensors(request, state)
    with meter.timing(_BLOCKED):
        queue.schedule_async_request(request)
    if writer := queue.async_calls[0].async_caller.process:
        writer.join()
    with meter.timing(_BLOCKED):
        assert queue.maybe_finalize_async_calls(blocking=True)


def _load(scenario: Scenario, folder: Path, profiles: Path | None) -> dict[str, _Cost]:
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    log = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("megatron_ckpt_fix").addHandler(log)
    job, meter = Job(scenario, seed=2), _Meter(profiles)
    gc.collect()
    with meter.timing(_LOAD):
        saving.load(job, folder / "whole")
        job.optimizer.zero_grad()
        job.optimizer.prepare_grads()  # The guard has checked the first step by here.
    if os.environ["RANK"] == "0" and not os.environ[DISABLE]:
        assert any("resume verified" in record.getMessage() for record in log.buffer)
    return meter.costs


def _measure(
    scenario: Scenario, variants: list[str], options: argparse.Namespace
) -> tuple[int, dict[str, dict[str, list[_Cost]]]]:
    """The checkpoint's size, and the costs of each round by kind and variant."""
    from megatron_ckpt_fix.selftest.launch import Launcher

    costs: dict[str, dict[str, list[_Cost]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        launcher = Launcher("fused", False, Path(scratch), fork=True, timeout=600)
        folder = Path(scratch, "checkpoints")
        works = [functools.partial(_save, scenario, folder, options.asynchronous, options.profiles)]
        if options.load:
            works.append(functools.partial(_load, scenario, folder, options.profiles))
        for variant in _in_turn(variants, options.rounds):
            for name in ("small", "whole", "asynchronous"):
                (folder / name).mkdir(parents=True)
            for work in works:
                ranks = launcher.run(work, scenario.ranks, variant, "run")
                for kind in ranks[0]:
                    cpu, wall, peak = zip(*(rank[kind] for rank in ranks), strict=True)
                    cost = _Cost(sum(cpu), max(wall), max(peak))
                    costs.setdefault(kind, {}).setdefault(variant, []).append(cost)
            size = sum(file.stat().st_size for file in (folder / "whole").iterdir())
            shutil.rmtree(folder)
    return size, costs


def _in_turn(variants: list[str], rounds: int) -> list[str]:
    """Each goes first as often, since a run's cost depends on the run before."""
    count = len(variants)
    return [variants[(first + n) % count] for first in range(rounds) for n in range(count)]


def _cells(costs: dict[str, list[_Cost]], variants: list[str]) -> list[str]:
    # Noise only adds, so the best round counts.
    stock, *others = (_Cost(*map(min, zip(*costs[name], strict=True))) for name in variants)
    cells = [f"{stock.cpu:.2f} s, {stock.wall:.2f} s, +{stock.megabytes:.0f} MB"]
    for cpu, wall, megabytes in others:
        cells.append(f"{cpu / stock.cpu:.2f}x, {wall / stock.wall:.2f}x, +{megabytes:.0f} MB")
    return cells


def _report(options: argparse.Namespace) -> None:
    import torch

    from megatron_ckpt_fix import status
    from megatron_ckpt_fix.selftest import machine

    machine.prepare("fused", False)
    torch.use_deterministic_algorithms(False)  # It fills every new tensor.
    status()
    gc.freeze()
    variants = ["all", "", *options.without]
    titles = ["Stock", "Everything", *(f"Without {names}" for names in options.without)]
    print(
        f"megatron-core {_release()}. Each cell has CPU time, wall time and a rank's peak memory."
    )
    print(f"| Model | Ranks | | {' | '.join(titles)} |")
    print("| --- " * (3 + len(titles)) + "|")
    for model in options.models:
        for ranks in options.ranks:
            size, costs = _measure(_scenario(model, ranks), variants, options)
            for kind, rounds in costs.items():
                row = [f"{model}, {size / 1e6:.0f} MB", str(ranks), kind, *_cells(rounds, variants)]
                print(f"| {' | '.join(row)} |", flush=True)


def _release() -> str:
    from importlib.metadata import version

    return version("megatron-core")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["large", "experts"]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        metavar="NAMES",
        help="a further column for each list of fixes or tiers, with those disabled",
    )
    parser.add_argument("--no-asynchronous", dest="asynchronous", action="store_false")
    parser.add_argument("--no-load", dest="load", action="store_false")
    parser.add_argument("--profiles", type=Path, help="a folder for each rank's cProfile")
    return parser.parse_args()


def _run_in_job_environment() -> int:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tools import releases

    env = os.environ | ENVIRONMENT | {"PYTHONWARNINGS": "ignore", _INNER: "1"}
    folders = map(str, releases.unpack_resiliency(sys.executable, _release()))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), *folders]))
    return subprocess.run([sys.executable, *sys.argv], env=env, check=False).returncode


if __name__ == "__main__":
    chosen = _options()
    if _INNER not in os.environ:
        sys.exit(_run_in_job_environment())
    _report(chosen)
