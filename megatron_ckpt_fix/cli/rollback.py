"""Point a run's trackers at its newest whole checkpoint, unless the tracked one is whole."""

import argparse

from ..offline.runs.rollback import FIRST_LAUNCH, NOTHING_WHOLE, ROLLED_BACK, Rollback, rollback
from ..runtime.wording import counted
from ._checkpoints import add_non_persistent, print_notes, with_team
from ._output import add_json_flag, print_json, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the folder that the job saves to")
    parser.add_argument("--to", metavar="N", type=int, help="go to this iteration instead")
    add_non_persistent(parser)
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    given, other, to = options.folder, options.non_persistent, options.to
    if not (report := with_team(lambda team: rollback(given, other, to, team), over_ranks=True)):
        return 0
    if options.json:
        print_json(vars(report))
    else:
        for folder in report.finished:
            print_line(f"Finished the interrupted save {folder}.")
        for problem in report.problems:
            print_line(f"Found: {problem}")
        for old, new in report.set_aside.items():
            print_line(f"Renamed {old} to {new}.")
        print_notes(report.notes)
        print_line(f"{report.path}: {_conclusion(report, to)}")
    return 1 if report.outcome == NOTHING_WHOLE else 0


def _conclusion(report: Rollback, to: int | None) -> str:
    unchanged = f"Nothing {'else ' if report.finished else ''}was changed."
    if report.outcome == FIRST_LAUNCH:
        return f"it holds no finished save, so this is a first launch. {unchanged}"
    if report.outcome == NOTHING_WHOLE and to is not None:
        return f"iteration {to} is damaged. {unchanged}"
    if report.outcome == NOTHING_WHOLE:
        return f"no whole ancestor is left to resume from. {unchanged}"
    if report.outcome != ROLLED_BACK:
        resume = f"the job resumes from {report.checkpoint}. " if report.checkpoint else ""
        return f"{resume}{unchanged}"
    lost = report.steps_lost
    cost = "" if lost is None else f" {counted(lost, 'step')} {'is' if lost == 1 else 'are'} lost."
    return f"the trackers now name {report.checkpoint}.{cost}"
