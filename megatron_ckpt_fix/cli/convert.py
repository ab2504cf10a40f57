"""Write a checkpoint as fully_reshardable, which stock Megatron loads on other parallel layouts."""

import argparse
from typing import TYPE_CHECKING

from ..offline.workers import Team
from ._checkpoints import add_checkpoint, print_findings, print_notes, with_team
from ._output import add_json_flag, print_json, print_line

if TYPE_CHECKING:
    from ..offline.convert.run import Conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "checkpoint", "CKPT")
    parser.add_argument("output", metavar="OUT", help="a folder that does not exist yet")
    choice = parser.add_mutually_exclusive_group()
    text = "drop the optimizer and the other training state"
    choice.add_argument("--weights-only", action="store_true", help=text)
    text = "whether stock Megatron will resume with expert parallelism (default: as it was saved)"
    choice.add_argument("--expert-parallel", choices=("yes", "no"), help=text)
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    def work(team: Team) -> "Conversion":
        from ..offline.convert.run import convert  # Here, since it imports numpy.

        apart = None if options.expert_parallel is None else options.expert_parallel == "yes"
        return convert(options.checkpoint, options.output, team, options.weights_only, apart)

    result = with_team(work, over_ranks=True)
    if result is None:
        return 0
    if options.json:
        print_json(vars(result) | {"findings": [each._asdict() for each in result.findings]})
    else:
        _print_report(result)
    return 1 if result.findings else 0


def _print_report(result: "Conversion") -> None:
    if result.weights_only:
        print_line("Dropped the optimizer and the other training state.")
    elif result.format is None:
        print_line("It has no distributed optimizer, so its tensors were copied as they are.")
    elif result.format == "fully_reshardable":
        print_line("Its optimizer's state was fully_reshardable already.")
    else:
        print_line(f"Converted the optimizer's state from {result.format} to fully_reshardable.")
    print_findings(result.findings)
    print_notes(result.notes)
    state = "has what is listed above, as the input does" if result.findings else "passes the check"
    print_line(f"Wrote {result.output}, which {state}.")
