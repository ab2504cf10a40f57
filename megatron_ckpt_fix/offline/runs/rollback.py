"""`rollback`: points a run's trackers at a checkpoint that has been verified."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from ...runtime.disk.journal import finish_interrupted_save
from ...runtime.disk.rollback import can_roll_back, roll_back
from ...runtime.disk.run_folder import Tip
from ...runtime.disk.saves import Save
from ...runtime.errors import CheckpointFixError
from ...runtime.paths import TRAIN_STATE, is_local
from ...runtime.wording import some_of
from ..reader.locate import read_step
from ..reader.step_folders import search
from ..workers import Team
from .beginning import foreign_layout, is_first_launch
from .choice import Choice, ancestors_of, can_be_tracked, choose, unknown_ancestry, unverified
from .folder import disagreements, is_step_folder, open_run
from .health import DAMAGED, INTERRUPTED, UNVERIFIED, WHOLE, Health, health_of

FIRST_LAUNCH, UNCHANGED = "first-launch", "unchanged"
ROLLED_BACK, NOTHING_WHOLE = "rolled-back", "nothing-whole"


@dataclass
class Rollback:
    path: str
    outcome: str = UNCHANGED
    checkpoint: str | None = None  # What the next launch resumes from.
    iteration: int | None = None
    steps_lost: int | None = 0  # None if it is not known where the run was.
    ancestry_known: bool = True
    problems: list[str] = field(default_factory=list)
    finished: list[str] = field(default_factory=list)  # Saves that had been interrupted.
    set_aside: dict[str, str] = field(default_factory=dict)  # By its old path, each new one.
    notes: list[str] = field(default_factory=list)


class _Interrupted(Exception):
    def __init__(self, save: Save) -> None:
        self.save = save


def rollback(given: str, non_persistent: str | None, to: int | None, team: Team) -> Rollback:
    if to is None and team.on_every_rank(lambda: _is_absent(given)):
        if non_persistent and team.on_every_rank(lambda: _holds_saves(non_persistent)):
            raise CheckpointFixError(
                f"{given} does not exist, but {non_persistent} holds checkpoints. If the path is "
                "right, create that folder"
            )
        return Rollback(given, FIRST_LAUNCH, notes=[f"{given} does not exist."])
    finished: list[Path] = []
    while True:
        attempt = _Attempt(given, non_persistent, team, finished)
        try:
            return attempt.go_to(to)
        except _Interrupted as found:  # Its record, too, is only then in place. So start anew.
            attempt.finish(found.save)
            finished.append(found.save.folder)


class _Attempt:
    """Every rank verifies its share, and comes to the same choice. Rank 0 alone writes."""

    def __init__(
        self, given: str, non_persistent: str | None, team: Team, finished: list[Path]
    ) -> None:
        self._team, self._finished = team, finished
        self._open = lambda: open_run(given, non_persistent)
        self._run = team.on_every_rank(self._open)
        self._report = Rollback(str(self._run.root), finished=list(map(str, finished)))

    def go_to(self, to: int | None) -> Rollback:
        run, report, everywhere = self._run, self._report, self._team.on_every_rank
        if reason := everywhere(lambda: foreign_layout(run)):
            if to is not None:
                raise CheckpointFixError(f"{reason}, so it cannot be rolled back")
            report.notes.append(f"{reason}, so nothing was verified.")
            return report
        if to is None and everywhere(lambda: is_first_launch(run)):
            report.outcome = FIRST_LAUNCH
            report.notes += [f"The save {save.folder} was cut off." for save in run.saves]
            report.notes += [f"{head.folder} was saved once, and is gone." for head in run.heads]
            return report
        tip = everywhere(lambda: self._tip(is_needed=to is None))
        choice = self._choose(tip) if to is None else self._choose_by_number(to, tip)
        disorder = [tip.problem] if tip else list(run.garbled.values())
        split = disagreements(run, tip.save if tip else None)
        report.problems = [*filter(None, disorder), *split]
        is_due = bool(report.problems) or not tip or choice.target != tip.save
        report.problems += [reason for _, reason in choice.damaged]
        report.notes += choice.notes
        if to is None and split:
            report.notes.append(
                "If you edited a tracker to go back, use `rollback --to N` instead."
            )
        everywhere(self._require_unchanged)
        if not (target := choice.target):
            report.outcome, report.steps_lost = NOTHING_WHOLE, None
            return report
        self._describe(target, tip, is_chosen=to is None)
        if is_due:
            damaged = [save.folder for save, _ in choice.damaged]
            everywhere(lambda: None if self._team.rank else self._write(target, damaged))
        return report

    def finish(self, save: Save) -> None:
        def finish_each() -> None:
            found = search(str(save.folder)) if is_step_folder(save.folder) else None
            for folder in found.checkpoints if found else [save.folder]:
                finish_interrupted_save(folder)

        self._team.on_every_rank(self._require_unchanged)
        self._team.on_every_rank(lambda: None if self._team.rank else finish_each())

    def _tip(self, is_needed: bool) -> Tip | None:
        """Where the run was may be unclear, which a number from the user settles."""
        with contextlib.suppress(*(() if is_needed else (CheckpointFixError,))):
            return self._run.tip()
        return None

    def _judge(self, save: Save) -> Health:
        health = health_of(save, self._team)
        if health.state == INTERRUPTED and save.folder not in self._finished:
            raise _Interrupted(save)
        return health

    def _choose(self, tip: Tip | None) -> Choice:
        if not tip:
            return Choice(None, [], [])
        return choose(self._run, tip.save, ancestors_of(self._run, tip.save), self._judge)

    def _choose_by_number(self, number: int, tip: Tip | None) -> Choice:
        """Both a persistent and a non-persistent save may have it."""
        run = self._run
        saves = list(filter(can_be_tracked, run.saves))
        if not (named := [save for save in saves if save.iteration == number]):
            there = some_of((save.iteration for save in saves), 10, in_order=True) or "none"
            raise CheckpointFixError(f"{run.root} has no iteration {number}. It has {there}")
        line = run.line_of(tip.save) if tip else []
        choice = Choice(None, [], [])
        for save in sorted(named, key=lambda each: [*line, each].index(each)):
            health = self._judge(save)
            if health.state == DAMAGED:
                choice.damaged.append((save, health.reason))
                continue
            if health.state not in (WHOLE, UNVERIFIED):
                raise CheckpointFixError(f"{save.folder.name} was not verified: {health.reason}")
            choice.notes.extend(health.remarks)
            if health.state == UNVERIFIED:
                choice.notes.append(unverified(health))
            if health.has_optimizer is False:
                choice.notes.append(f"{save.folder} holds no optimizer state.")
            if tip and save not in line and (save.iteration or 0) <= (tip.save.iteration or 0):
                choice.notes.append(f"{save.folder} is no ancestor of {tip.save.folder.name}.")
            return choice._replace(target=save)
        return choice

    def _describe(self, target: Save, tip: Tip | None, is_chosen: bool) -> None:
        run, report = self._run, self._report
        report.checkpoint, report.iteration = str(target.folder), target.iteration
        if not tip:
            report.steps_lost, report.ancestry_known = None, False
            return
        report.steps_lost = max(0, (tip.save.iteration or 0) - (target.iteration or 0))
        if target.folder == tip.save.folder:
            report.ancestry_known = bool(target.record) or target.folder in run.named.values()
        else:
            report.ancestry_known = run.is_known(target, tip.save)
        if is_chosen and not report.ancestry_known:
            report.notes.append(unknown_ancestry(target))

    def _require_unchanged(self) -> None:
        before, now = self._run, self._open()
        if any(
            getattr(before, part) != getattr(now, part)
            for part in ("named", "garbled", "heads", "saves")
        ):
            raise CheckpointFixError(
                f"the trackers or the saves in {now.root} changed while it was verified, so "
                "nothing was rolled back. Stop the job that writes there first"
            )

    def _write(self, target: Save, damaged: list[Path]) -> None:
        run, report = self._run, self._report
        if not can_roll_back(run):
            causes = "".join(f"{problem}. " for problem in report.problems[:1])
            raise CheckpointFixError(
                f"{causes}The trackers of {run.root} cannot be pointed at {target.folder.name}: "
                "they or their folders are read-only"
            )
        state = target.folder / TRAIN_STATE  # A copy of it becomes the tracker.
        if state.exists() and (step := read_step(state)) not in (target.iteration, "release"):
            raise CheckpointFixError(f"{state} holds step {step}, so no tracker can lead to it")
        renamed = roll_back(run, target, damaged)
        report.outcome = ROLLED_BACK
        report.set_aside = {str(old): str(new) for old, new in renamed.items()}


def _is_absent(given: str) -> bool:
    """Not so below a broken link or a closed folder, where the run may well be."""
    if not is_local(given):
        return False
    path = Path(os.path.abspath(given))
    try:
        path.lstat()
    except FileNotFoundError:
        return not any(each.is_symlink() and not each.exists() for each in path.parents)
    return False


def _holds_saves(given: str) -> bool:
    return not _is_absent(given) and not is_first_launch(open_run(given))
