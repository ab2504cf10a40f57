"""Test whether checkpoints are complete, intact and sensible."""

import argparse
from typing import TYPE_CHECKING, Any

from ..offline.check.findings import Report
from ..offline.workers import Team
from ..runtime.errors import CheckpointFixError
from ..runtime.wording import counted
from ._checkpoints import (
    add_checkpoint,
    add_non_persistent,
    in_units,
    print_findings,
    print_notes,
    with_team,
)
from ._output import add_json_flag, print_json, print_line

if TYPE_CHECKING:
    from ..offline.runs.checking import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "checkpoints", "CKPT", searches=True, several=True)
    parser.add_argument("--all", action="store_true", help="check every iteration of a run")
    parser.add_argument("--quick", action="store_true", help="read only metadata and sizes")
    add_non_persistent(parser)
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    paths, quick = options.checkpoints, options.quick
    if options.non_persistent is not None and len(paths) > 1:
        raise CheckpointFixError("--non-persistent belongs to one run: give one path with it")

    def work(team: Team) -> list["Outcome"]:
        from ..offline.runs.checking import Outcome, check_path, check_run  # It imports numpy.

        check, outcomes = check_run if options.all else check_path, []
        for path in paths:
            try:
                outcomes.append(check(path, options.non_persistent, team, quick))
            except (CheckpointFixError, OSError) as error:  # It must not hide the others.
                if len(paths) == 1:
                    raise
                outcomes.append(Outcome(path, [], errors=[str(error)]))
        return outcomes

    if not (outcomes := with_team(work, over_ranks=True)):
        return 0
    errors = [error for outcome in outcomes for error in outcome.errors]
    if options.json:
        parts = [_outcome_as_json(outcome, quick) for outcome in outcomes]
        print_json(parts[0] if len(parts) == 1 else _joined(None, parts, [], errors, quick))
    else:
        for outcome in outcomes:
            _print_outcome(outcome, quick)
    if errors:
        raise CheckpointFixError("; ".join(errors))
    return 1 if any(outcome.kinds for outcome in outcomes) else 0


def _outcome_as_json(outcome: "Outcome", quick: bool) -> dict[str, Any]:
    parts = [_as_json(report, quick) for report in outcome.reports]
    found = _joined(outcome.path, parts, outcome.notes, outcome.errors, quick)
    advice = {"ancestor": outcome.ancestor and outcome.ancestor._asdict()} if outcome.kinds else {}
    return (parts[0] if outcome.is_single else found) | advice


def _as_json(report: Report, quick: bool) -> dict[str, Any]:
    return vars(report) | {"quick": quick, "findings": [each._asdict() for each in report.findings]}


def _joined(
    path: str | None, parts: list[dict[str, Any]], notes: list[str], errors: list[str], quick: bool
) -> dict[str, Any]:
    """With the keys of one checkpoint's report, so that a script need not tell the two apart."""
    return {
        "path": path,
        "iteration": None,
        "bytes_read": sum(part["bytes_read"] for part in parts),
        "findings": [finding for part in parts for finding in part["findings"]],
        "notes": notes,
        "quick": quick,
        "checkpoints": parts,
        **({"errors": errors} if errors else {}),
    }


def _print_outcome(outcome: "Outcome", quick: bool) -> None:
    for report in outcome.reports:
        _print_report(report, quick)
    print_notes([] if outcome.is_single else outcome.notes)
    if outcome.reports and not outcome.is_single:
        # The report under the run's own path is on its trackers.
        own = [report for report in outcome.reports if report.path != outcome.path]
        own = own or outcome.reports
        bad = sum(bool(report.findings) for report in own) or "none"
        print_line(f"{outcome.path}: {counted(len(own), 'checkpoint')}, {bad} with findings.")
    if ancestor := outcome.ancestor:
        scope = ", as far as its metadata and sizes show" if quick else ""
        print_line(f"The checkpoint to use is {ancestor.path}{scope}. To resume from it, run:")
        print_line(f"  {ancestor.command}")


def _print_report(report: Report, quick: bool) -> None:
    print_findings(report.findings)
    print_notes(report.notes)
    if report.findings:
        print_line(f"{report.path}: {counted(len(report.findings), 'finding')}.")
    else:
        scope = "metadata and sizes" if quick else in_units(report.bytes_read)
        print_line(f"{report.path}: no findings in {scope}.")
