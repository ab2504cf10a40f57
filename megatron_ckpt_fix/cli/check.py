"""Test whether a checkpoint is complete, intact and sensible."""

import argparse

from ..offline.check.findings import Report
from ..offline.workers import Team
from ..runtime.wording import counted
from ._checkpoints import add_checkpoint, in_units, print_findings, print_notes, with_team
from ._output import add_json_flag, print_json, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "checkpoint", "CKPT")
    parser.add_argument("--quick", action="store_true", help="read only metadata and sizes")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    def work(team: Team) -> Report:
        from ..offline.check.run import check  # Here, since it imports numpy.

        return check(options.checkpoint, team, options.quick)

    if not (report := with_team(work, over_ranks=True)):
        return 0
    if options.json:
        findings = [finding._asdict() for finding in report.findings]
        print_json(vars(report) | {"quick": options.quick, "findings": findings})
    else:
        print_findings(report.findings)
        print_notes(report.notes)
        if report.findings:
            print_line(f"{report.path}: {counted(len(report.findings), 'finding')}.")
        else:
            scope = "metadata and sizes" if options.quick else in_units(report.bytes_read)
            print_line(f"{report.path}: no findings in {scope}.")
    return 1 if report.findings else 0
