"""One scenario: 8 steps on stock, against the same steps with stops, under each variant."""

import dataclasses
import functools
import importlib
import itertools
import logging
import logging.handlers
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..parity.hooks import Tracing
from ..parity.trace import Trace
from .judgement import Judgement, judge
from .launch import Launcher, RankFailed
from .request import STOCK, Variant
from .scenarios import STEPS, Scenario

_SEED = 1234
_GUARD_VERDICT = re.compile(r" verified| is not exact")  # Among our other messages.


class _Run(NamedTuple):
    trace: Path
    checkpoint: Path | None
    guard: list[tuple[bool, str]]


def run_trial(
    launcher: Launcher, scenario: Scenario, variants: Mapping[str, Variant]
) -> dict[str, Judgement]:
    @functools.cache
    def run(disable: str, start: int, stop: int, source: Path | None) -> _Run:
        """Train from `source` or from scratch, and save unless the run is complete.

        A resume without steps is a detour.
        """
        target = None
        if stop < STEPS:
            saver = {"": "fixed", STOCK.saving: "stock"}.get(disable, "partly-fixed")
            name = f"checkpoint-{scenario.name}.{saver}.step{stop}."
            target = Path(tempfile.mkdtemp(prefix=name, dir=launcher.folder))
        phase = "resume" if source else "save" if target else "train"
        label = f"{scenario.name}-{phase}"
        trace = Path(tempfile.mkdtemp(prefix=f"trace-{label}.", dir=launcher.folder))
        job = scenario
        if source and start == stop:
            job = dataclasses.replace(scenario, whole_experts=not scenario.whole_experts)
        work = functools.partial(_train, job, range(start, stop), source, target, trace)
        try:
            return _Run(trace, target, launcher.run(work, scenario.ranks, disable, label)[0])
        except RankFailed as error:
            raise RankFailed(f"{phase}: {error}") from None

    def judgement(variant: Variant) -> Judgement:
        runs: list[_Run] = []
        stops = sorted(scenario.stops * (2 if scenario.detour else 1))
        for start, stop in itertools.pairwise((0, *stops, STEPS)):
            try:
                source = runs[-1].checkpoint if runs else None
                runs.append(run(variant.resuming if runs else variant.saving, start, stop, source))
            except RankFailed as error:
                return Judgement("crash", detail=str(error))
        said = [line for each in runs for line in each.guard]
        return judge(reference, Trace(*(each.trace for each in runs)), said)

    try:
        reference = Trace(run(STOCK.saving, 0, STEPS, None).trace)
    except RankFailed as error:
        return dict.fromkeys(variants, Judgement("untested", detail=str(error)))
    return {name: judgement(variant) for name, variant in variants.items()}


def _train(
    scenario: Scenario, done: range, source: Path | None, target: Path | None, trace: Path
) -> list[tuple[bool, str]]:
    """`done` counts the steps before each one. Returns what the guard said."""
    # These may import Megatron, which a new process is only now ready for.
    modules = ("plain_job", "plain_job") if scenario.adam == "torch" else ("job", "saving")
    jobs, saving = (importlib.import_module(f"{__package__}.{name}") for name in modules)
    if scenario.asynchronous:
        saving.asynchronous_saving()  # Where it is missing, the reference fails too: untested.
    recorder = Tracing(trace).recorder
    recorder.position = -1  # What is trained before the load belongs to no run.
    log = logging.handlers.BufferingHandler(capacity=1000)
    logger = logging.getLogger("megatron_ckpt_fix")
    logger.handlers += [log, logging.StreamHandler()]
    job = jobs.Job(scenario, _SEED + 1 + done.start if source else _SEED, resuming=bool(source))
    if source:
        if scenario.before_load:
            (job.update if scenario.before_load == "update" else job.train_step)(0)
        saving.load(job, source)
    for step in (count + 1 for count in done):
        if scenario.configured == "new lr" and not source and step == scenario.stops[0] + 1:
            job.adopt_new_rate()
        recorder.position = step
        job.train_step(step)
    if target:
        saving.save(job, target)
    said = ((record.levelno >= logging.WARNING, record.getMessage()) for record in log.buffer)
    return [(warns, line) for warns, line in said if _GUARD_VERDICT.search(line)]
