"""Apply the same fixes to a Megatron source tree or installed package."""

import argparse
from pathlib import Path

from .. import patching
from ..fixes import NAMES_BY_TIER
from ..fixes._too_old import TOO_OLD
from ..runtime import settings
from ..runtime.errors import CheckpointFixError
from ._output import add_json_flag, print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tree", type=Path, metavar="TREE", help="a checkout or site-packages folder"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--check", action="store_true", help="change nothing; exit 1 if a fix is missing"
    )
    mode.add_argument("--reverse", action="store_true", help="restore the tree")
    mode.add_argument(
        "--output", type=Path, metavar="DIR", help="write a patch series there instead"
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="NAME[,NAME]",
        help=f"act on these fixes or tiers alone; the tiers are {', '.join(NAMES_BY_TIER)}",
    )
    parser.add_argument(
        "--skip-unrecognised",
        action="store_true",
        help="leave out each fix that does not fit this tree, and the fixes that need it",
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    names = settings.choose_fixes(",".join(options.only or ["all"]), NAMES_BY_TIER, "--only")
    if not names:
        raise CheckpointFixError("--only names no fix")
    folder = patching.find_tree(options.tree)
    if options.check:
        rows = patching.check(folder, names)
    elif options.reverse:
        rows = patching.reverse(folder, names)
    elif options.output:
        rows = patching.write_series(folder, names, options.output, options.skip_unrecognised)
    else:
        rows = patching.patch(folder, names, options.skip_unrecognised)

    problems = [f"{row.fix}: {row.detail}" for row in rows if row.state == "unrecognised"]
    if options.json:
        states = {row.fix: row.state for row in rows}
        print_json({"tree": str(folder.root), "fixes": states, "problems": problems})
    elif rows:
        print_table(("fix", "state"), ((row.fix, row.state) for row in rows))
        if options.reverse and any(row.state == "in-source" for row in rows):
            print(
                "\nThe fixes that are in-source came from patch files, and stay. If `patch` had "
                "upgraded their helpers, that is undone."
            )
        if any(row.detail == TOO_OLD.reason for row in rows):
            problems = [TOO_OLD.reason]
        for problem in problems:
            print(f"\n{'Skipped' if options.skip_unrecognised else 'Problem'}: {problem}")
    elif options.reverse:
        print("Nothing to reverse.")
    else:
        print("No fix applies to this tree. Patch the megatron-core that it runs on.")
    failing = ("missing",) if options.skip_unrecognised else ("missing", "unrecognised")
    return 1 if any(row.state in failing for row in rows) else 0
