"""Train, save and resume on the installed Megatron: stock beside fixed."""

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from ..diagnosis import missing_requirements
from ..runtime import settings
from ..runtime.errors import CheckpointFixError
from ..selftest.request import STOCK, Result, Trial, Variant
from ..selftest.runner import count_gpus, run_trials
from ..selftest.scenarios import COMMON, PYTORCH, SCENARIOS, STEPS, Scenario
from ..selftest.sweep import sweep
from ._output import add_json_flag, print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scenarios",
        nargs="*",
        metavar="SCENARIO",
        help="by default the common ones. `all` is every Megatron scenario, and `pytorch` every "
        "plain PyTorch one. Or choose from: " + ", ".join(SCENARIOS | PYTORCH),
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep logs and checkpoints there")
    parser.add_argument(
        "--sweep",
        type=int,
        nargs="?",
        const=0,
        metavar="SEED",
        help="run generated scenarios that cover every pair of options, with the fixes only",
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    scenarios = _chosen(",".join(options.scenarios), options.sweep)
    needs_megatron = any(scenario.adam != "torch" for scenario in scenarios)
    if missing := missing_requirements(needs_megatron):
        hint = ". `selftest pytorch` needs only torch" if needs_megatron else ""
        raise CheckpointFixError("; ".join(missing) + hint)
    disabled = os.environ.get(settings.DISABLE, "")
    variants = {"stock": STOCK, "fixed": Variant(disabled, disabled)}
    if options.sweep is not None:
        del variants["stock"]
    trials = [Trial(scenario, variants) for scenario in scenarios]

    console = Console(stderr=True)
    with (
        tempfile.TemporaryDirectory(prefix="megatron-ckpt-fix-") as scratch,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        task = progress.add_task("Scenarios", total=len(trials))
        results = run_trials(trials, folder, count_gpus(), lambda _: progress.advance(task))

    if options.json:
        print_json({"scenarios": [_as_json(result) for result in results]})
    else:
        _print_report(results)
    outcomes = {result.judgements["fixed"].outcome for result in results}
    alarm = any(result.judgements["fixed"].alarm for result in results)
    return 1 if alarm or outcomes & {"crash", "drift"} else 0 if "exact" in outcomes else 2


def _chosen(text: str, seed: int | None) -> list[Scenario]:
    if seed is not None:
        rows = {row.name: row for row in sweep(seed)}
        names = settings.choose(text, rows, "selftest") or set(rows)
        return [row for name, row in rows.items() if name in names]
    known, groups = SCENARIOS | PYTORCH, {"all": SCENARIOS, "pytorch": PYTORCH}
    words = ["".join(word.split()).lower() for word in text.split(",")]
    expanded = ",".join(name for word in words for name in groups.get(word, [word]))
    names = settings.choose(expanded, [*known, "pytorch"], "selftest") or set(COMMON)
    return [scenario for name, scenario in known.items() if name in names]


def _as_json(result: Result) -> dict[str, object]:
    judgements = {name: judgement.as_json() for name, judgement in result.judgements.items()}
    return {
        "name": result.scenario.name,
        "device": result.device,
        "adam": result.adam,
        **judgements,
    }


def _print_report(results: list[Result]) -> None:
    rows = [(r.scenario.name, r.device, *map(str, r.judgements.values())) for r in results]
    print_table(("scenario", "device", *results[0].judgements), rows)
    print()
    for kind, device, adam in dict.fromkeys((r.scenario.adam, r.device, r.adam) for r in results):
        if kind != "torch":
            print(f"The {kind} Adam on the {device.upper()} is {adam}.")
    for result in results:
        fixed = result.judgements["fixed"]
        for line in filter(None, [fixed.detail, *(fixed.guard if fixed.alarm else ())]):
            print(f"{result.scenario.name}: {line}")
    tally = Counter(result.judgements["fixed"].outcome for result in results)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in tally.items())
    print(f"With the fixes: {summary}. Each of {STEPS} steps was compared bit for bit.")
