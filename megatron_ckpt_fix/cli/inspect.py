"""Show what a checkpoint holds, without torch or Megatron."""

import argparse
from typing import Any

from ..offline.inspect import list_tensors, summarise
from ._checkpoints import add_checkpoint, in_units, print_notes, with_team
from ._output import add_json_flag, print_columns, print_json, print_line

_RESUMES_ON = {
    "any": "any layout",
    "other-data-parallel-sizes": "another data-parallel size, with the rest of the layout and the "
    "buckets as they were; the weights alone on any layout",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "checkpoint", "CKPT")
    parser.add_argument(
        "--keys", metavar="PATTERN", help="list the tensors that match, such as '*'"
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    if options.keys is None:
        report: Any = with_team(lambda team: summarise(options.checkpoint, team))
        (print_json if options.json else _print_summary)(report)
        return 0
    report = list_tensors(options.checkpoint, options.keys)
    (print_json if options.json else _print_tensors)(report)
    return 0 if report["tensors"] else 1


def _print_summary(report: dict[str, Any]) -> None:
    optimizer, sizes = report["optimizer"], report["bytes"]
    layout = [f"{axis.replace('_', ' ')} {size}" for axis, size in report["layout"].items()]
    rows = {
        "path": [report["path"]],
        "iteration": ["not recorded" if report["iteration"] is None else str(report["iteration"])],
        "format": [report["format"] + (", with ckpt_fix.json" if report["sidecar"] else "")],
        **(_optimizer_rows(optimizer) if optimizer else {"optimizer": ["not saved"]}),
        "parallel sizes": [", ".join(layout) or "not recorded"],
        "writing ranks": [str(report["writing_ranks"])],
        "resumes on": [_RESUMES_ON[report["resumes_on"]]],
        "size": [in_units(sum(sizes.values())), *(f"{in_units(n)} {k}" for k, n in sizes.items())],
        "classes": report["classes"],
    }
    print_columns(
        ("" if n else name, text) for name, row in rows.items() for n, text in enumerate(row)
    )
    print_notes(report["notes"])


def _optimizer_rows(optimizer: dict[str, Any]) -> dict[str, list[str]]:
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
