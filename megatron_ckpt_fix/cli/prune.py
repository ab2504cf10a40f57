"""Remove a run's old checkpoints, or say which would go."""

import argparse
import functools
from typing import TYPE_CHECKING

from ..offline.runs.folder import open_run
from ..offline.workers import Team, has_other_ranks
from ..runtime.errors import CheckpointFixError
from ..runtime.wording import counted
from ._checkpoints import add_run, in_units, name_in, print_notes, with_team
from ._output import add_json_flag, print_columns, print_json, print_line

if TYPE_CHECKING:
    from ..offline.runs.pruning import Pruning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--keep", type=int, required=True, metavar="N", help="keep the newest N whole checkpoints"
    )
    parser.add_argument("--every", type=int, metavar="K", help="also keep each multiple of K")
    parser.add_argument("--yes", action="store_true", help="remove them, and not only say which")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    def work(team: Team) -> "Pruning":
        from ..offline.runs.pruning import prune  # Here, since it imports numpy.

        opener = functools.partial(open_run, options.folder, options.non_persistent)
        return prune(opener, options.keep, options.every, not options.yes, team)

    for flag, number in (("--keep", options.keep), ("--every", options.every)):
        if number is not None and number < 1:
            raise CheckpointFixError(f"{flag} must be at least 1, not {number}")
    if has_other_ranks():
        raise CheckpointFixError("prune works on one machine: run it without torchrun")
    result = with_team(work)
    assert result
    if options.json:
        lists = {"keep": result.keep, "remove": result.remove}
        print_json(vars(result) | {k: [each._asdict() for each in v] for k, v in lists.items()})
    else:
        _print_report(result)
    if result.errors:
        raise CheckpointFixError("; ".join(result.errors))
    return 1 if result.problems else 0


def _print_report(result: "Pruning") -> None:
    if result.problems:
        for problem in result.problems:
            print_line(f"Problem: {problem}")
        print_line(
            "Nothing was removed, since the run may need an earlier checkpoint. "
            "See `megatron-ckpt-fix list` and `megatron-ckpt-fix rollback`."
        )
        return
    words = ("remove", "keep") if result.dry_run else ("removed", "kept")
    print_columns(
        (word, name_in(result.path, each.path), in_units(each.bytes), each.reason)
        for word, verdicts in zip(words, (result.remove, result.keep), strict=True)
        for each in verdicts
    )
    print_notes(result.notes)
    print_line(f"Verified {', '.join(name_in(result.path, path) for path in result.verified)}.")
    size = in_units(sum(each.bytes for each in result.remove))
    amount = f"{counted(len(result.remove), 'folder')} with {size}"
    if not result.remove:
        print_line("There is nothing to remove.")
    elif result.dry_run:
        print_line(f"Nothing was removed. Add --yes to remove {amount}.")
    elif not result.errors:
        print_line(f"Removed {amount}.")
