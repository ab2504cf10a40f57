"""`check` in a run's folder: every iteration, and the ancestor to use in place of a bad one."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...runtime.disk.run_folder import BOTH_TRACKERS, RunFolder
from ...runtime.disk.saves import Save, is_trackable
from ...runtime.errors import CheckpointFixError
from ...runtime.paths import CONFIG, NON_PERSISTENT
from ..check.findings import Report
from ..check.run import check, check_each
from ..reader.step_folders import search
from ..workers import Team
from .beginning import foreign_layout
from .choice import ancestors_of, choose, unknown_ancestry, unverified
from .folder import disagreements, is_step_folder, open_run
from .health import DAMAGED, INTERRUPTED, UNREADABLE, UNVERIFIED, WHOLE, Health, health_of
from .single_files import is_legacy

_OF_FILES = {"damaged", "manifest-mismatch"}
_LOST_STATE = {
    "incomplete-tensor",
    "optimizer-state-missing",
    "not-finite",
    "negative-second-moment",
}
_STILL_RESUMES = {"interrupted", "map-unusable"}  # No ancestor would be better.
_MOST_ALIKE = 3  # A fault of the job is in all of its saves, and one check is not to read them all.
_DEPTH = 4  # As from verl's global_step_N/actor/model/dist_ckpt up to the step.


class Ancestor(NamedTuple):
    path: str
    iteration: int | None
    ancestry_known: bool
    command: str


@dataclass
class Outcome:
    """For one path that the user gave."""

    path: str
    reports: list[Report]
    is_single: bool = False
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # Of what could not be checked.
    ancestor: Ancestor | None = None

    @property
    def kinds(self) -> set[str]:
        return _kinds(self.reports)


def check_path(given: str, non_persistent: str | None, team: Team, quick: bool) -> Outcome:
    if found := team.on_every_rank(lambda: search(given)):
        outcome = Outcome(found.path, check_each(found, team, quick), notes=found.notes)
    else:
        report = check(given, team, quick)
        outcome = Outcome(report.path, [report], True, report.notes)

    def advise() -> None:
        if around := team.on_every_rank(lambda: _run_around(given, non_persistent)):
            kinds = outcome.kinds - _STILL_RESUMES
            _Checker(around[0], team, quick).advise(outcome, around[1], kinds)

    if outcome.kinds - _STILL_RESUMES:
        _noting_failure(advise, outcome)
    return outcome


def check_run(given: str, non_persistent: str | None, team: Team, quick: bool) -> Outcome:
    run = team.on_every_rank(lambda: open_run(given, non_persistent))
    if not (run.saves or run.named or run.garbled):
        raise CheckpointFixError(f"{given} holds neither a tracker nor an iteration's folder")
    checker, outcome = _Checker(run, team, quick), Outcome(str(run.root), [])
    tip, problems = None, list(run.garbled.values())
    try:
        tip = team.on_every_rank(run.tip)
        problems = [tip.problem] if tip else problems
    except CheckpointFixError as error:
        problems.append(str(error))
    if is_foreign := team.on_every_rank(lambda: foreign_layout(run)):
        outcome.notes.append(f"{is_foreign}, which was not checked.")
    elif problems := list(filter(None, problems)):
        outcome.reports.append(Report(str(run.root)))
        for problem in problems:
            outcome.reports[0].add("damaged", problem)
    outcome.notes += [f"{each}." for each in disagreements(run)]
    tracked = filter(None, map(run.tracked_in, run.homes))
    saves = {save.folder: save for save in (*reversed(run.saves), *tracked)}
    for save in saves.values():
        try:
            outcome.reports += checker.reports_of(save)
        except (CheckpointFixError, OSError) as error:
            outcome.errors.append(str(error))
    outcome.notes += checker.notes
    if tip and outcome.kinds and not is_foreign:
        last = tip.save

        def advise() -> None:
            if (kinds := _kinds(checker.reports_of(last)) - _STILL_RESUMES) or problems:
                checker.advise(outcome, last, kinds, is_all_read=True)
            else:
                outcome.notes.append(
                    f"The job resumes from {last.folder}, which needs no rollback."
                )

        _noting_failure(advise, outcome)
    return outcome


class _Checker:
    def __init__(self, run: RunFolder, team: Team, quick: bool) -> None:
        self._run, self._team, self._quick = run, team, quick
        self.notes: list[str] = []  # On what could not be checked, for its format.
        self._reports: dict[Path, list[Report]] = {}

    def reports_of(self, save: Save) -> list[Report]:
        if save.folder not in self._reports:
            self._reports[save.folder] = self._check(save)
        return self._reports[save.folder]

    def advise(
        self, outcome: Outcome, failing: Save | None, kinds: set[str], is_all_read: bool = False
    ) -> None:
        """`failing` has those kinds of findings. None stands for the trackers."""
        run = self._run
        tip = self._team.on_every_rank(run.tip)
        if not tip:
            return
        start = failing or tip.save
        alike: list[Save] = []  # Their files are whole, but not their values.

        def judge(save: Save) -> Health:
            health = health_of(save, self._team, quick=True)
            if save == failing and kinds:
                return health._replace(state=DAMAGED, reason=f"{save.folder} has findings")
            if health.state != WHOLE:
                return health._replace(state=WHOLE) if health.state == INTERRUPTED else health
            found = _kinds(self.reports_of(save)) & (kinds | _OF_FILES | _LOST_STATE)
            alike.extend([save] if found and not found & _OF_FILES else ())
            if len(alike) >= _MOST_ALIKE and not is_all_read:
                raise CheckpointFixError(
                    f"its {_MOST_ALIKE} newest whole ancestors have findings too. With --all, "
                    "every iteration is checked"
                )
            reason = f"{save.folder} has findings"
            return health._replace(state=DAMAGED, reason=reason) if found else health

        # Never one on a branch that the run has left.
        line = [tip.save, *ancestors_of(run, tip.save)]
        choice = choose(run, start, (s for s in ancestors_of(run, start) if s in line), judge)
        outcome.notes += [note for note in choice.notes if note not in outcome.notes]
        if start.folder != tip.save.folder:
            outcome.notes.append(f"The job does not resume from it, but from {tip.save.folder}.")
        if not (target := choice.target):
            outcome.notes.append(f"No ancestor in {run.root} can take its place.")
            return
        # Without a number, `rollback` goes back only from damage to the tracked one's files.
        is_default = (
            start.folder == tip.save.folder and not alike and (not kinds or "damaged" in kinds)
        )
        words = ["megatron-ckpt-fix", "rollback", str(run.root)]
        words += [] if is_default else ["--to", str(target.iteration)]
        if run.homes[-1] != run.root / NON_PERSISTENT:
            words += ["--non-persistent", str(run.homes[-1])]
        is_known = bool(target.record) if target == start else run.is_known(target, start)
        outcome.notes += [] if is_known else [unknown_ancestry(target)]
        outcome.ancestor = Ancestor(
            str(target.folder), target.iteration, is_known, shlex.join(words)
        )

    def _check(self, save: Save) -> list[Report]:
        """`health_of` knows more formats, and what a save's record and its step's folder need."""
        team, folder = self._team, save.folder
        health, reports = health_of(save, team, quick=True), []
        if health.state == UNREADABLE:
            raise CheckpointFixError(health.reason)
        self.notes += [unverified(health)] if health.state == UNVERIFIED else health.notes
        if health.state == UNVERIFIED:
            return []
        if team.on_every_rank(lambda: (folder / CONFIG).exists()):
            reports = [check(str(folder), team, self._quick)]
        elif is_step_folder(folder) and (found := team.on_every_rank(lambda: search(str(folder)))):
            reports = check_each(found, team, self._quick)
        if reports and (health.state != DAMAGED or _kinds(reports) & _OF_FILES):
            return reports
        report = reports[0] if reports and not is_step_folder(folder) else None
        if not report:
            reports.append(report := Report(str(folder), save.iteration))
        if health.state == WHOLE and team.on_every_rank(lambda: is_legacy(folder)):
            report.notes.append(
                "It is in the legacy `torch` format, so its values were not tested."
            )
            health = health if self._quick else health_of(save, team)
            sizes = (path.stat().st_size for path in folder.glob("mp_rank_*/*.pt"))
            report.bytes_read = 0 if self._quick else sum(sizes)
        if health.state == UNREADABLE:
            raise CheckpointFixError(health.reason)
        if health.state == DAMAGED:
            report.add("damaged", health.reason)
        return reports


def _kinds(reports: list[Report]) -> set[str]:
    return {finding.kind for report in reports for finding in report.findings}


def _noting_failure(advise: Callable[[], None], outcome: Outcome) -> None:
    """The findings stand, whatever keeps us from giving advice."""
    try:
        advise()
    except (CheckpointFixError, OSError) as error:
        outcome.notes.append(f"No ancestor can be named: {error}.")


def _run_around(given: str, non_persistent: str | None) -> tuple[RunFolder, Save | None] | None:
    """The run, and its save that `given` stands for or lies in. None for a garbled tracker's."""
    spellings = Path(os.path.abspath(given)), Path(os.path.realpath(given))
    folders = [each for path in spellings for each in (path, *path.parents[: _DEPTH - 1])]
    is_home = any(os.path.lexists(spellings[0] / name) for name in BOTH_TRACKERS)
    own = None if is_home else next((each for each in folders if is_trackable(each.name)), None)
    if not (is_home or own):
        return None
    home = own.parent if own else spellings[0]
    run = open_run(str(home.parent if home.name == NON_PERSISTENT else home), non_persistent)
    if foreign_layout(run):
        return None
    home = next((each for each in run.homes if each.resolve() == home.resolve()), home)
    if own:
        return run, run.save_at(home / own.name)
    return run, None if any(file.parent == home for file in run.garbled) else run.tracked_in(home)
