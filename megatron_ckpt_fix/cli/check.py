"""Test whether a checkpoint is complete, intact and sensible."""

import argparse
from typing import Any

from ..offline.check.findings import Report
from ..offline.reader.step_folders import Found, search
from ..offline.workers import Team
from ..runtime.wording import counted
from ._checkpoints import add_checkpoint, in_units, print_findings, print_notes, with_team
from ._output import add_json_flag, print_json, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "checkpoint", "CKPT", searches=True)
    parser.add_argument("--quick", action="store_true", help="read only metadata and sizes")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    given, quick = options.checkpoint, options.quick

    def work(team: Team) -> tuple[Found | None, list[Report]]:
        from ..offline.check.run import check, check_each  # Here, since it imports numpy.

        found = team.on_every_rank(lambda: search(given))
        return found, check_each(found, team, quick) if found else [check(given, team, quick)]

    if not (outcome := with_team(work, over_ranks=True)):
        return 0
    found, reports = outcome
    if options.json:
        parts = [_as_json(report, quick) for report in reports]
        print_json(_joined(found, parts, quick) if found else parts[0])
    else:
        for report in reports:
            _print_report(report, quick)
        if found:
            print_notes(found.notes)
            bad = sum(bool(report.findings) for report in reports) or "none"
            print_line(f"{found.path}: {counted(len(reports), 'checkpoint')}, {bad} with findings.")
    return 1 if any(report.findings for report in reports) else 0


def _as_json(report: Report, quick: bool) -> dict[str, Any]:
    return vars(report) | {"quick": quick, "findings": [each._asdict() for each in report.findings]}


def _joined(found: Found, parts: list[dict[str, Any]], quick: bool) -> dict[str, Any]:
    """With the keys of one checkpoint's report, so that a script need not tell the two apart."""
    return {
        "path": found.path,
        "iteration": None,
        "bytes_read": sum(part["bytes_read"] for part in parts),
        "findings": [finding for part in parts for finding in part["findings"]],
        "notes": found.notes,
        "quick": quick,
        "checkpoints": parts,
    }


def _print_report(report: Report, quick: bool) -> None:
    print_findings(report.findings)
    print_notes(report.notes)
    if report.findings:
        print_line(f"{report.path}: {counted(len(report.findings), 'finding')}.")
    else:
        scope = "metadata and sizes" if quick else in_units(report.bytes_read)
        print_line(f"{report.path}: no findings in {scope}.")
