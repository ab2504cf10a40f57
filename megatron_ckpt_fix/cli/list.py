"""Show a run's iterations: their ancestry, size and health."""

import argparse
from typing import Any

from ..offline.runs.folder import open_run
from ..offline.runs.listing import list_run
from ._checkpoints import add_run, in_units, name_in, print_notes, with_team
from ._output import add_json_flag, print_columns, print_json, print_line

_HEADINGS = ("iteration", "time", "size", "parent", "optimizer", "health", "standing")
_LEFTOVERS = {
    "unfinished": "an unfinished save, killed or still running",
    "staging": "the staging folder of a save, killed or still running",
    "temporary": "a temporary file",
    "half-removed": "left by a prune that was cut off",
    "set-aside": "set aside by a recovery or a rollback",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    folder = open_run(options.folder, options.non_persistent)
    report = with_team(lambda team: list_run(folder, team))
    assert report
    if options.json:
        print_json(report)
    else:
        _print_report(report)
    return 1 if report["problems"] else 0


def _print_report(report: dict[str, Any]) -> None:
    root = report["path"]
    print_columns([_HEADINGS, *(_cells(row, root) for row in report["iterations"])])
    if leftovers := report["leftovers"]:
        print_line()
        rows = (
            (name_in(root, each["path"]), in_units(each["bytes"]), _LEFTOVERS[each["kind"]])
            for each in leftovers
        )
        print_columns([("leftover", "size", "what it is"), *rows])
    if report["problems"] or report["notes"]:
        print_line()
    for problem in report["problems"]:
        print_line(f"Problem: {problem}")
    print_notes(report["notes"])


def _cells(row: dict[str, Any], root: str) -> tuple[str, ...]:
    parent, state = row["parent"]["path"], row["parent"]["state"]
    if parent:
        state = name_in(root, parent) + ("" if state == "there" else f" ({state})")
    remarks = [
        "" if row["persistent"] else "non-persistent",
        "a tracker names it" if row["trackers"] and row["standing"] != "tracked" else "",
        "its save may be running" if row["standing"] == "untracked" else "",
        f"a link to {row['link']}" if row["link"] else "",
    ]
    return (
        name_in(root, row["path"]),
        row["time"][:19].replace("T", " ") if row["time"] else "-",
        in_units(row["bytes"]),
        state,
        {True: "yes", False: "no", None: "unknown"}[row["optimizer"]],
        row["health"],
        ", ".join([row["standing"], *filter(None, remarks)]),
    )
