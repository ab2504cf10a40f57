"""Write a mended copy of a checkpoint, which stock Megatron loads."""

import argparse
from typing import TYPE_CHECKING

from ..offline.workers import Team, has_other_ranks
from ..runtime.errors import CheckpointFixError
from ._checkpoints import add_checkpoint, print_findings, print_notes, with_team
from ._output import add_json_flag, print_json, print_line

if TYPE_CHECKING:
    from ..offline.repair import Repair


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "checkpoint", "CKPT")
    parser.add_argument("output", metavar="OUT", help="a folder that does not exist yet")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    def work(team: Team) -> "Repair":
        from ..offline.repair import repair  # Here, since it imports numpy.

        return repair(options.checkpoint, options.output, team)

    if has_other_ranks():
        raise CheckpointFixError("repair works on one machine: run it without torchrun")
    result = with_team(work)
    assert result
    if options.json:
        print_json(vars(result) | {"findings": [each._asdict() for each in result.findings]})
    else:
        _print_report(result)
    return 1 if result.findings else 0


def _print_report(result: "Repair") -> None:
    for step in result.repaired:
        print_line(step)
    if result.findings:
        print_line("This cannot be recovered:")
    print_findings(result.findings)
    print_notes(result.notes)
    if result.output is None:
        print_line("Nothing was written, since a copy would hide the damage.")
    else:
        state = "still has what is listed above" if result.findings else "passes the check"
        what = result.output if result.repaired else f"{result.output}, a plain copy"
        print_line(f"Wrote {what}, which {state}.")
