"""A save and a load of a GPT's whole state: on stock, without the guard, and with everything on."""

import functools
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

from . import Result
from .ranks import ADAM, FIXED, STOCK, find_place, make_launcher, read_events, record_events

_VARIANTS = {"stock": STOCK, "no_guard": "guard", "all": FIXED}
_HIDDEN = {"gpu": 512, "cpu": 256}  # For checkpoints of about 530 and 130 MB.

_Figures = dict[str, float]


def run(folder: Path, deadline: float) -> Result:
    """The variants take turns in new processes. Each goes first twice, if there is the time."""
    place = find_place()
    launcher = make_launcher(place, folder)
    scenario = Scenario("", ADAM, shape=Shape(12, _HIDDEN[place.device]), dp=place.ranks)
    checkpoints, events = folder / "checkpoints", folder / "events.jsonl"
    taken: dict[str, dict[str, list[_Figures]]] = {}
    names, rounds, longest = list(_VARIANTS), 0, 0.0
    while rounds < 2 * len(names) and (not rounds or time.monotonic() + 1.5 * longest < deadline):
        start, first = time.monotonic(), rounds % len(names)
        for name in names[first:] + names[:first]:
            checkpoints.mkdir()
            for job in (_save, _load):
                work = functools.partial(job, scenario, checkpoints, events, place.on_gpu)
                ranks = launcher.run(work, place.ranks, _VARIANTS[name], name)
                for operation in ranks[0]:
                    whole = of_the_job([rank[operation] for rank in ranks])
                    taken.setdefault(operation, {}).setdefault(name, []).append(whole)
            size = sum(file.stat().st_size for file in (checkpoints / "later").iterdir())
            shutil.rmtree(checkpoints)
        rounds, longest = rounds + 1, max(longest, time.monotonic() - start)

    costs = {operation: beside_stock(variants) for operation, variants in taken.items()}
    figures = {"ranks": place.ranks, "rounds": rounds, "checkpoint_mb": size // 10**6, **costs}
    save, load = (costs[each]["all"]["ratio_to_stock"]["seconds"] for each in ("save", "load"))
    summary = f"a save takes {save} times stock's time, and a load {load} times, with {place}"
    verdicts = [event["outcome"] for event in read_events(events, "verdict")]
    is_guarded = verdicts == ["verified"] * rounds  # Else its cost would not be among these.
    problems = [] if is_guarded else [f"in {rounds} rounds the guard's verdicts are {verdicts}"]
    return Result("measured", summary, figures, problems)


def of_the_job(ranks: list[_Figures]) -> _Figures:
    """The CPU time of all ranks, and otherwise the worst rank's figure."""
    worst = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
    return worst | {"cpu_seconds": sum(rank["cpu_seconds"] for rank in ranks)}


def beside_stock(variants: dict[str, list[_Figures]]) -> dict[str, Any]:
    """Each variant's figures and their ratios to stock's, and what the guard adds."""
    typical = {variant: _over_rounds(rounds) for variant, rounds in variants.items()}
    stock = typical["stock"]
    report: dict[str, Any] = {}
    for variant, own in typical.items():
        ratios = {name: round(own[name] / stock[name], 2) for name in own if stock[name] > 0}
        report[variant] = {name: round(value, 3) for name, value in own.items()}
        report[variant]["seconds_by_round"] = [round(r["seconds"], 3) for r in variants[variant]]
        if variant != "stock":
            report[variant]["ratio_to_stock"] = ratios
    added = {name: round(typical["all"][name] - typical["no_guard"][name], 3) for name in stock}
    return report | {"added_by_guard": added}


def _over_rounds(rounds: list[_Figures]) -> _Figures:
    """The least time, since noise only adds to it, and the median memory."""
    values = {name: [each[name] for each in rounds] for name in rounds[0]}
    return {
        name: min(each) if name.endswith("seconds") else statistics.median(each)
        for name, each in values.items()
    }


def _save(scenario: Scenario, folder: Path, events: Path, on_gpu: bool) -> dict[str, _Figures]:
    """A process's first save also starts helper processes, and makes NCCL's connections."""
    from megatron_ckpt_fix.selftest import saving

    job = _new_job(scenario, events, seed=1)
    job.train_step(1)
    first = _measure(lambda: saving.save(job, folder / "first"), on_gpu)
    job.train_step(2)
    later = _measure(lambda: saving.save(job, folder / "later"), on_gpu)
    return {"first_save": first, "save": later}


def _load(scenario: Scenario, folder: Path, events: Path, on_gpu: bool) -> dict[str, _Figures]:
    from megatron_ckpt_fix.selftest import saving

    job = _new_job(scenario, events, seed=2)

    def load() -> None:
        saving.load(job, folder / "later")
        job.optimizer.zero_grad()
        job.optimizer.prepare_grads()  # The guard does all its work by here.

    return {"load": _measure(load, on_gpu)}


def _new_job(scenario: Scenario, events: Path, seed: int) -> Any:
    import torch

    from megatron_ckpt_fix.selftest.job import Job

    torch.use_deterministic_algorithms(False)  # It fills each new tensor, which no real job pays.
    record_events(events)
    return Job(scenario, seed)


def _measure(work: Callable[[], object], on_gpu: bool) -> _Figures:
    import torch.distributed as dist

    from .meter import measure_on_gpu, measure_time

    dist.barrier()
    return measure_on_gpu(work) if on_gpu else measure_time(work)
