"""Compare two checkpoints, bit for bit unless a tolerance is given."""

import argparse
import math
from typing import TYPE_CHECKING, Any

from ..offline.workers import Team
from ._checkpoints import add_checkpoint, print_notes, with_team
from ._output import add_json_flag, print_columns, print_json, print_line

if TYPE_CHECKING:
    from ..offline.diff.objects import Difference
    from ..offline.diff.run import Diff


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "a", "A")
    add_checkpoint(parser, "b", "B")
    parser.add_argument("--atol", type=_tolerance, help="let floats differ by this much")
    parser.add_argument("--rtol", type=_tolerance, help="and by this share of B's value")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out the keys that match, such as optimizer or 'common.args.*'; may be repeated",
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    is_exact = options.atol is None and options.rtol is None

    def work(team: Team) -> "Diff":
        from ..offline.diff.comparison import Tolerance  # Here, since these import numpy.
        from ..offline.diff.run import diff

        tolerance = None if is_exact else Tolerance(options.atol or 0.0, options.rtol or 0.0)
        return diff(options.a, options.b, team, tolerance, options.ignore)

    if not (found := with_team(work, over_ranks=True)):
        return 0
    if options.json:
        print_json(vars(found) | {"differences": list(map(_as_json, found.differences))})
    else:
        _print_report(found, is_exact)
    return 1 if found.differences else 2 if found.not_compared else 0


def _tolerance(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 1e-6")


def _as_json(difference: "Difference") -> dict[str, Any]:
    key, a, b, tally = difference
    # JSON has no infinity.
    figures = {k: None if v == math.inf else v for k, v in tally._asdict().items()} if tally else {}
    return {"key": key, "a": a, "b": b, "elements": figures or None}


def _print_report(found: "Diff", is_exact: bool) -> None:
    print_columns((difference.key, _in_words(difference)) for difference in found.differences)
    for reason in found.not_compared:
        print_line(f"Not compared: {reason}")
    print_notes(found.notes)
    scope = f"{found.tensors:,} tensors and {found.values:,} other values"
    masked = f" {found.padding:,} elements of padding were masked." if found.padding else ""
    if count := len(found.differences):
        print_line(
            f"{count:,} {'key differs' if count == 1 else 'keys differ'}, of {scope}.{masked}"
        )
    else:
        outcome = "equal bit for bit" if is_exact else "equal within the tolerance"
        start = "The rest is" if found.not_compared else "A and B are"
        print_line(f"{start} {outcome}: {scope}.{masked}")


def _in_words(difference: "Difference") -> str:
    _, a, b, tally = difference
    if a is None or b is None:
        return f"only in {'B' if a is None else 'A'}: {a or b}"
    if tally is None or (a != b and tally.compared == 1):
        return f"{a} in A, {b} in B" if a != b else f"differs: {a} in both"
    return (
        f"{tally.differing:,} of {tally.compared:,} elements differ, by up to "
        f"{tally.max_absolute:.3g} (relative {tally.max_relative:.3g})"
    )
