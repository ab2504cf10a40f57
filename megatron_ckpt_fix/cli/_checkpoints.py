"""What the commands for checkpoints on disk share."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..offline.check.findings import Finding
from ..offline.workers import Team
from ..runtime.errors import CheckpointFixError
from ._output import print_line

_Report = TypeVar("_Report")
_PATIENCE = 0.5  # Seconds until progress is shown.


def add_checkpoint(
    parser: argparse.ArgumentParser,
    name: str,
    shown: str,
    searches: bool = False,
    several: bool = False,
) -> None:
    text = "an iteration's folder, or its parent with the tracker"
    text += ", or a framework's folder of a step" if searches else ""
    parser.add_argument(name, metavar=shown, nargs="+" if several else None, help=text)


def add_non_persistent(parser: argparse.ArgumentParser) -> None:
    text = "the folder of the run's non-persistent checkpoints, if the saves do not record it"
    parser.add_argument("--non-persistent", metavar="DIR", help=text)


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the folder with the iterations and trackers")
    add_non_persistent(parser)


def with_team(work: Callable[[Team], _Report], over_ranks: bool = False) -> _Report | None:
    """None on every rank but the first, which alone reports."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Starting them slows numpy's import, for nothing.
    with contextlib.closing(_Bar()) as bar:
        team = Team(bar.show)
        try:
            with team.with_other_ranks() if over_ranks else contextlib.nullcontext():
                report = work(team)
        except (CheckpointFixError, OSError):
            if team.rank:
                return None
            raise
    return None if team.rank else report


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print_line(f"{finding.kind}: {finding.problem}")
        print_line(f"  Cause: {finding.cause}")
        print_line(f"  What to do: {finding.remedy}")


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_line(f"Note: {note}")


def in_units(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} B"


def name_in(root: str, path: str) -> str:
    return path.removeprefix(os.path.join(root, ""))


class _Bar:
    def __init__(self) -> None:
        self._is_wanted = sys.stderr.isatty() and os.environ.get("LOCAL_RANK", "0") == "0"
        self._start = time.monotonic()
        self._progress: Any = None

    def show(self, activity: str, part: float) -> None:
        if not self._is_wanted or time.monotonic() < self._start + _PATIENCE:
            return
        if not self._progress:
            from rich.console import Console
            from rich.progress import Progress

            # Without a thread of its own, since workers are forked.
            self._progress = Progress(
                console=Console(stderr=True), transient=True, auto_refresh=False
            )
            self._task = self._progress.add_task(activity, total=1)
            self._progress.start()
        self._progress.update(self._task, description=activity, completed=part, refresh=True)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
