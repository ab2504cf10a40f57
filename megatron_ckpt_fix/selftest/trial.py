"""One scenario: 8 steps on stock, against the same steps with stops, under each variant."""

import functools
import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .fingerprint import fingerprint
from .launch import Launcher, RankFailed
from .request import STOCK, Variant
from .scenarios import STEPS, Scenario
from .verdict import Trace, Verdict, compare

_SEED = 1234


def run_trial(
    launcher: Launcher, scenario: Scenario, variants: Mapping[str, Variant]
) -> dict[str, Verdict]:
    @functools.cache
    def run(
        disable: str, start: int, stop: int, source: Path | None
    ) -> tuple[list[Trace], Path | None]:
        """Train from `source` or from scratch, and save unless the run is complete."""
        target = None
        if stop < STEPS:
            saver = {"": "fixed", STOCK.saving: "stock"}.get(disable, "partly-fixed")
            name = f"checkpoint-{scenario.name}.{saver}.step{stop}."
            target = Path(tempfile.mkdtemp(prefix=name, dir=launcher.folder))
        phase = "resume" if source else "save" if target else "train"
        work = functools.partial(_train, scenario, start, stop, source, target)
        try:
            return launcher.run(work, scenario.ranks, disable, f"{scenario.name}-{phase}"), target
        except RankFailed as error:
            raise RankFailed(f"{phase}: {error}") from None

    def judge(variant: Variant) -> Verdict:
        traces: list[Trace] = [{} for _ in reference]
        checkpoint = None
        for start, stop in itertools.pairwise((0, *scenario.stops, STEPS)):
            try:
                disable = variant.resuming if checkpoint else variant.saving
                parts, checkpoint = run(disable, start, stop, checkpoint)
            except RankFailed as error:
                return Verdict("crash", detail=str(error))
            traces = [trace | part for trace, part in zip(traces, parts, strict=True)]
        return compare(reference, traces)

    try:
        reference, _ = run(STOCK.saving, 0, STEPS, None)
    except RankFailed as error:
        return dict.fromkeys(variants, Verdict("untested", detail=str(error)))
    return {name: judge(variant) for name, variant in variants.items()}


def _train(
    scenario: Scenario, start: int, stop: int, source: Path | None, target: Path | None
) -> Trace:
    from . import saving  # These import Megatron, which a new process is only now ready for.
    from .job import Job

    if scenario.asynchronous:
        saving.asynchronous_saving()  # Where it is missing, the reference fails too: untested.
    job = Job(scenario, _SEED + 1 + start if source else _SEED, resuming=bool(source))
    if source:
        if scenario.before_load:
            (job.update if scenario.before_load == "update" else job.train_step)(0)
        saving.load(job, source)
    trace = {}
    for step in range(start + 1, stop + 1):
        if scenario.configured == "new lr" and not source and step == scenario.stops[0] + 1:
            job.adopt_new_rate()
        losses = job.train_step(step)
        trace[step] = fingerprint(job.gpt, job.optimizer, losses)
    if target:
        saving.save(job, target)
    return trace
