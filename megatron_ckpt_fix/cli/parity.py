"""Compare two traced runs step by step, and name the first difference."""

import argparse
import itertools
import os
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from ..parity.comparison import CAUSES, Comparison, Key, Mismatch, compare
from ..parity.trace import GRADIENTS, INPUTS, OUTPUTS, STATE, UPDATE, Trace
from ..runtime import components
from ..runtime.errors import CheckpointFixError
from ..runtime.wording import counted, some_of
from ._output import add_json_flag, print_columns, print_json, print_line

_STATE_COLUMNS = {
    "weights": (components.WEIGHTS, components.BUFFERS),
    "masters": (components.MASTERS,),
    "moments": (components.FIRST_MOMENTS, components.SECOND_MOMENTS, components.OTHER_STATE),
    "steps": (components.STEPS,),
    "settings": (components.RATES, components.SETTINGS, components.SCHEDULER),
    "scale": (components.LOSS_SCALE,),
    "RNG": (components.RNG,),
}
_COLUMNS = [*_STATE_COLUMNS, INPUTS, OUTPUTS, GRADIENTS, UPDATE]
_WITH_VALUES = (components.STEPS, components.LOSS_SCALE, *_STATE_COLUMNS["settings"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, run in (("TRACE_A", "straight"), ("TRACE_B", "resumed")):
        parser.add_argument(name, type=Path, help=f"what `run --trace` recorded of the {run} run")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    # `Path.resolve` would raise on a loop of links.
    if os.path.realpath(options.TRACE_A) == os.path.realpath(options.TRACE_B):
        raise CheckpointFixError("both traces are the same folder: give each run one of its own")
    console = Console(stderr=True)
    result = compare(
        Trace(options.TRACE_A),
        Trace(options.TRACE_B),
        lambda ranks: track(
            ranks, "Ranks", console=console, transient=True, disable=not console.is_terminal
        ),
    )
    if options.json:
        print_json(_as_json(result))
    else:
        _print_grid(result)
        _print_conclusion(result)
    return 1 if result.mismatches else 0


def _row(equal: dict[Key, bool]) -> dict[str, bool]:
    row: dict[str, bool] = {}
    for (stage, component), is_equal in equal.items():
        holders = (name for name, held in _STATE_COLUMNS.items() if component in held)
        column = next(holders, "settings") if stage == STATE else stage
        row[column] = row.get(column, True) and is_equal
    return {column: row[column] for column in _COLUMNS if column in row}


def _as_json(result: Comparison) -> dict[str, Any]:
    first = None
    if result.mismatches:
        first = {
            "step": result.first_step,
            "cause": result.cause,
            "mismatches": [mismatch._asdict() for mismatch in result.earliest()],
        }
    return {
        "equal": first is None,
        "ranks": result.ranks,
        "resumed_before": sorted(result.resumes),
        "tests_a_resume": result.tests_a_resume,
        "steps": [{"step": step, "equal": _row(equal)} for step, equal in result.steps.items()],
        "first_difference": first,
        "not_compared": sorted(result.unread),
    }


def _print_grid(result: Comparison) -> None:
    rows = {step: _row(equal) for step, equal in result.steps.items()}
    columns = [column for column in _COLUMNS if any(column in row for row in rows.values())]
    lines = [["step", *columns, ""]]
    # Steps in a row that look alike share a line.
    runs = itertools.groupby(
        enumerate(rows), lambda e: (e[1] - e[0], rows[e[1]], e[1] in result.resumes and e[1])
    )
    for (_, row, resumed), run in runs:
        steps = [step for _, step in run]
        cells = ({True: "=", False: "DIFF", None: ""}[row.get(column)] for column in columns)
        span = f"{steps[0]}-{steps[-1]}" if steps[1:] else str(steps[0])
        lines.append([span, *cells, "after a load" if resumed else ""])
    print_columns(lines)
    print_line()


def _print_conclusion(result: Comparison) -> None:
    if result.unread:
        print_line(f"Not compared: {len(result.unread):,} tensors that were quantized or freed.")
    if result.first_step is None:
        steps, ranks = len(result.steps), result.ranks
        print_line(f"Equal at {counted(steps, 'step')} in common, on {counted(ranks, 'rank')}.")
    else:
        print_line(f"First difference at step {result.first_step}: {CAUSES[result.cause]}.")
        by_component: dict[str, list[Mismatch]] = {}
        for mismatch in result.earliest():
            by_component.setdefault(mismatch.component, []).append(mismatch)
        for component, mismatches in by_component.items():
            print_line(f"  {component}: {_describe(mismatches)}")
        loaded = result.resumes.get(result.first_step, [])
        if result.cause == "lost-state" and loaded and result.saved.isdisjoint(loaded):
            print_line(f"Neither run saved {loaded[-1]}: it may have differed before the load.")
    if not result.resumes:
        print_line("Neither run resumed from a checkpoint, so this says nothing about a resume.")
    elif not result.tests_a_resume:
        print_line("Both runs resumed at the same steps, so this says nothing about a resume.")


def _describe(mismatches: list[Mismatch]) -> str:
    first = mismatches[0]
    names, ranks = ({getattr(each, key) for each in mismatches} for key in ("name", "rank"))
    shown = first.name
    if first.component in _WITH_VALUES:
        shown += " is {} against {}".format(*first.values)
    text = some_of([shown, *(names - {first.name})], shown=1, in_order=True)
    text += f", on rank {first.rank}"
    return f"{text} and {counted(len(ranks) - 1, 'other')}" if len(ranks) > 1 else text
