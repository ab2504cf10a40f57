"""Show what a checkpoint holds, without torch or Megatron."""

import argparse
from collections.abc import Callable
from typing import Any

from ..offline.inspect import describe_each, list_tensors, summarise
from ..offline.reader.step_folders import search
from ..runtime.errors import CheckpointFixError
from ._checkpoints import add_checkpoint, in_units, print_notes, with_team
from ._output import add_json_flag, print_columns, print_json, print_line

_RESUMES_ON = {
    "any": "any layout",
    "other-data-parallel-sizes": "another data-parallel size, with the rest of the layout and the "
    "buckets as they were; the weights alone on any layout",
    "same-tensor-parallel-size": "any layout with the same tensor-parallel sizes",
    "with-expert-parallelism": "layouts with expert parallelism",
    "without-expert-parallelism": "layouts without expert parallelism",
    "none": "no layout for certain, as the notes explain",
    "unknown": "not known, since the common state is damaged",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "checkpoint", "CKPT", searches=True)
    parser.add_argument(
        "--keys", metavar="PATTERN", help="list the tensors that match, such as '*'"
    )
    parser.add_argument(
        "--classes",
        action="store_true",
        help="list the classes and functions that its pickles name",
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    def describe(path: str) -> Any:
        if options.keys is None:
            return with_team(lambda team: summarise(path, team))
        return list_tensors(path, options.keys)

    found = search(options.checkpoint)
    report = describe_each(found, describe) if found else describe(options.checkpoint)

    def show(part: dict[str, Any]) -> None:
        if options.keys is None:
            _print_summary(part, options.classes)
        else:
            _print_tensors(part)
        for problem in part["damage"]:
            print_line(f"damaged: {problem}")

    if options.json:
        print_json(report)
    elif found:
        _print_each(report, show)
    else:
        show(report)
    if report.get("errors"):
        raise CheckpointFixError("; ".join(report["errors"]))
    parts = report.get("checkpoints", [report])
    return 0 if options.keys is None or any(part["tensors"] for part in parts) else 1


def _print_each(report: dict[str, Any], show: Callable[[dict[str, Any]], None]) -> None:
    for part in report["checkpoints"]:
        if "tensors" in part:  # A summary starts with its path anyway.
            print_line(f"{part['path']}:")
        show(part)
        print_line()
    print_notes(report["notes"])


def _print_summary(report: dict[str, Any], with_classes: bool) -> None:
    optimizer, sizes = report["optimizer"], report["bytes"]
    samples = report["consumed_samples"]
    is_read = report["resumes_on"] != "unknown"
    layout = [f"{axis.replace('_', ' ')} {size}" for axis, size in report["layout"].items()]
    rows = {
        "path": [report["path"]],
        "iteration": ["not recorded" if report["iteration"] is None else str(report["iteration"])],
        "consumed samples": ["not recorded" if samples is None else str(samples)],
        "parent": [report["parent"] or "none recorded"],
        "format": [report["format"] + (", with ckpt_fix.json" if report["sidecar"] else "")],
        **(_optimizer_rows(optimizer, is_read) if optimizer else {"optimizer": ["not saved"]}),
        "parallel sizes": [", ".join(layout) or "not recorded"],
        "writing ranks": [str(report["writing_ranks"])],
        "resumes on": _layouts(report),
        "size": [in_units(sum(sizes.values())), *(f"{in_units(n)} {k}" for k, n in sizes.items())],
        "classes": report["classes"] if with_classes else [],
    }
    print_columns(
        ("" if n else name, text) for name, row in rows.items() for n, text in enumerate(row)
    )
    print_notes(report["notes"])


def _layouts(report: dict[str, Any]) -> list[str]:
    stock, fixed = (_RESUMES_ON[report[key]] for key in ("resumes_on", "resumes_with_fixes_on"))
    return [stock] if stock == fixed else [f"stock: {stock}", f"with the fixes: {fixed}"]


def _optimizer_rows(optimizer: dict[str, Any], is_read: bool) -> dict[str, list[str]]:
    if not is_read:
        return {"optimizer": ["saved, but its settings are in a damaged file"]}
    return {
        "optimizer": [", ".join([*optimizer["kinds"], optimizer["format"] or "not distributed"])],
        "step": [", ".join(map(str, optimizer["steps"])) or "not recorded"],
        "learning rate": [
            ", ".join(f"{r:g}" for r in optimizer["learning_rates"]) or "not recorded"
        ],
    }


def _print_tensors(report: dict[str, Any]) -> None:
    rows = [
        (t["key"], t["dtype"], str(t["shape"]), str(t["chunks"]), in_units(t["bytes"]))
        for t in report["tensors"]
    ]
    if rows:
        print_columns([("key", "type", "shape", "chunks", "size"), *rows])
    else:
        print_line("No tensor's key matches. A pattern may hold * and ?, in quotes.")
