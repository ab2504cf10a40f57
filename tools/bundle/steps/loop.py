"""Megatron-LM's `pretrain`: a run that saves and one that resumes, against stock's unbroken run."""

import functools
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..layout import LOOP, ROOT
from . import Result
from .commands import json_of
from .ranks import FIXED, STOCK, find_place, make_launcher, read_events, record_events

_STEPS, _RESUMED_FROM = 6, 3
_SCRIPT = str(ROOT / LOOP)
_COMPARED = {"weights", "RNG", "inputs", "gradients", "update"}  # At least, in each step.


def run(folder: Path, deadline: float, asynchronous: Sequence[str] = ()) -> Result:
    """`asynchronous` has the options that make the saves so."""
    place = find_place()
    launcher = make_launcher(place, folder, lambda: runpy.run_path(_SCRIPT))
    checkpoints, events = folder / "checkpoints", folder / "events.jsonl"
    common = "--train-iters", _STEPS, "--global-batch-size", 4 * place.ranks
    runs = {
        "unbroken": (STOCK, ()),
        # It trains on while an asynchronous save is written.
        "saving": (FIXED, ("--save", checkpoints, "--save-interval", _RESUMED_FROM, *asynchronous)),
        "resumed": (FIXED, ("--load", checkpoints, "--ckpt-step", _RESUMED_FROM)),
    }
    backends = set()
    for name, (disable, options) in runs.items():
        words = list(map(str, (*common, *options)))
        work = functools.partial(_pretrain, words, folder / name, events)
        backends.update(launcher.run(work, place.ranks, disable, name))
    figures = {
        "backend": ", ".join(sorted(backends)),
        "ranks": place.ranks,
        "saving": json_of("parity", folder / "unbroken", folder / "saving"),
        "resumed": json_of("parity", folder / "unbroken", folder / "resumed"),
        **{
            f"{kind}s": read_events(events, kind) for kind in ("save", "load", "verdict", "warning")
        },
    }
    summary = f"steps {_RESUMED_FROM + 1} to {_STEPS} equal the unbroken run's, with {place}"
    problems = problems_of(figures, place.backend, bool(asynchronous))
    return Result("passed", summary, figures, problems)


def problems_of(figures: dict[str, Any], backend: str, asynchronous: bool) -> list[str]:
    problems = []
    for name, first in (("saving", 1), ("resumed", _RESUMED_FROM + 1)):
        parity = figures[name]
        compared = [each["step"] for each in parity["steps"] if each["equal"].keys() >= _COMPARED]
        if difference := parity["first_difference"]:
            step, cause = difference["step"], difference["cause"]
            problems.append(f"the {name} run differs from step {step} ({cause})")
        elif compared != list(range(first, _STEPS + 1)) or parity["not_compared"]:
            problems.append(f"the {name} run was compared only in part")
    if not figures["resumed"]["tests_a_resume"]:
        problems.append("the resumed run loaded no checkpoint")
    if (verdicts := [each["outcome"] for each in figures["verdicts"]]) != ["verified"]:
        problems.append(f"the guard's verdicts are {verdicts}")
    if {each["asynchronous"] for each in figures["saves"]} != {asynchronous}:
        problems.append(f"the saves were not {'a' * asynchronous}synchronous")
    if figures["backend"] != backend:
        problems.append(f"the ranks used {figures['backend']}, and not {backend}")
    return problems + [f"a warning: {each['message']}" for each in figures["warnings"]]


def _pretrain(words: list[str], trace: Path, events: Path) -> str:
    import torch.distributed as dist
    from megatron.core.datasets import utils

    from megatron_ckpt_fix.parity.hooks import Tracing

    Tracing(trace)  # As `run --trace` does, but after the fork.
    record_events(events)
    utils.compile_helpers = lambda: None  # It runs `make`; wheels hold the result and no Makefile.
    vars(dist)["destroy_process_group"] = lambda *_, **__: None  # The launcher needs it to the end.
    sys.argv = [_SCRIPT, *words]
    runpy.run_path(_SCRIPT, run_name="__main__")
    return str(dist.get_backend())
