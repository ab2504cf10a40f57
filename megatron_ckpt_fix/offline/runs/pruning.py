"""`prune`: removes old checkpoints, once those that take their place are verified."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...runtime.disk.run_folder import RunFolder
from ...runtime.disk.saves import Save
from ...runtime.disk.unfinished import names_in_folder
from ...runtime.errors import CheckpointFixError
from ...runtime.wording import some_of
from ..check.run import check_location
from ..reader.locate import Location
from ..reader.step_folders import search
from ..workers import Team
from . import removal
from .folder import is_step_folder
from .footprint import footprint_of
from .health import DAMAGED, INTERRUPTED, WHOLE, health_of
from .keeping import Keeper, links_in, why_needed
from .single_files import is_legacy
from .standing import ABANDONED
from .survey import Entry, survey, tip_and_problems

# The findings of `check` for which an earlier checkpoint may be the only remedy.
_GRAVE = (
    *("damaged", "interrupted", "manifest-mismatch", "incomplete-tensor"),
    *("optimizer-state-missing", "not-finite", "negative-second-moment"),
)


class Verdict(NamedTuple):
    path: str
    iteration: int | None
    bytes: int
    reason: str


@dataclass
class Pruning:
    path: str
    dry_run: bool
    verified: list[str] = field(default_factory=list)
    keep: list[Verdict] = field(default_factory=list)
    remove: list[Verdict] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Why nothing may be removed.
    errors: list[str] = field(default_factory=list)  # What could not be deleted.
    notes: list[str] = field(default_factory=list)


def prune(
    open_run: Callable[[], RunFolder], keep: int, every: int | None, dry_run: bool, team: Team
) -> Pruning:
    found = survey(open_run(), team)
    _require_one_run(found.run)
    result = Pruning(str(found.run.root), dry_run, problems=found.problems)
    if result.problems or not found.tip:
        result.problems = result.problems or [f"no tracker in {result.path} names a checkpoint"]
        return result
    keeper = Keeper(found, found.tip, keep, every)
    for entry in keeper.to_verify:
        _verify(entry, team, result)
        if result.problems:
            return result
    if unseen := keeper.links.unreadable:
        result.notes.append(f"These could not be searched for links: {some_of(unseen)}.")
    if not all(found.run.is_known(save, found.tip) for save in found.run.line_of(found.tip)):
        result.notes.append(
            "The ancestry is unknown where saves have no record, so their numbers decide."
        )
    reasons = {entry.save.folder: keeper.reason(entry) for entry in found.entries}
    paths = (home / name for home in found.run.homes for name in names_in_folder(home))
    leftovers = list(filter(removal.is_half_removed, paths))
    for path in leftovers:
        verdict = Verdict(str(path), None, footprint_of(path).size, "an earlier prune was cut off")
        result.remove.append(verdict)
    if not dry_run:
        doomed = {e.save.folder: e for e in found.entries if not reasons[e.save.folder]}
        look = functools.partial(_look_again, open_run, found.tip, keeper.to_verify, doomed)
        withdrawn, spared = removal.withdraw(doomed, look)
        reasons |= spared
        _delete(team.in_turn("Removing", [*leftovers, *withdrawn.values()]), result)
    for entry in reversed(found.entries):
        save, reason = entry.save, reasons[entry.save.folder]
        if entry.footprint.entries or save.folder.is_symlink():
            verdict = Verdict(str(save.folder), save.iteration, entry.footprint.size, reason)
            if reason:
                result.keep.append(verdict)
            else:
                result.remove.append(verdict._replace(reason=_why_removed(entry)))
    return result


def _require_one_run(run: RunFolder) -> None:
    """With a mistyped --non-persistent, each of two runs would seem to have replaced the other."""
    records = (
        [s.record for s in run.saves if s.record and s.folder.parent == h] for h in run.homes
    )
    branches = [{branch for record in each for branch in record.line} for each in records]
    if run.homes[-1].parent != run.root and all(branches) and not set.intersection(*branches):
        raise CheckpointFixError(
            f"nothing was removed, since the saves in {run.homes[-1]} are of another run than "
            f"those in {run.root}"
        )


def _verify(entry: Entry, team: Team, result: Pruning) -> None:
    """By `check` where it can, which also sees that a run has diverged."""
    folder, health = entry.save.folder, entry.health
    if health.state == WHOLE and is_legacy(folder):
        health = health_of(entry.save, team)
    elif health.state == WHOLE:
        step = search(str(folder)) if is_step_folder(folder) else None
        for part in map(Path, step.checkpoints if step else [folder]):
            for finding in check_location(Location(part), team).report.findings:
                lines = result.problems if finding.kind in _GRAVE else result.notes
                lines.append(f"{part} fails `check` ({finding.kind}): {finding.problem}")
    if health.state in (DAMAGED, INTERRUPTED):
        result.problems.append(health.reason)
    elif health.state != WHOLE:
        raise CheckpointFixError(
            f"nothing was removed, since {folder.name} cannot be verified: {health.reason}"
        )
    if not result.problems:
        result.verified.append(str(folder))


def _look_again(
    open_run: Callable[[], RunFolder],
    old_tip: Save,
    verified: list[Entry],
    doomed: Mapping[Path, Entry],
    places: Mapping[Path, Path],
) -> dict[Path, str]:
    """Verifying takes long. A job may have gone on meanwhile, but it must not have gone back."""
    run = open_run()
    tip, problems = tip_and_problems(run)
    if problems or not tip or old_tip.folder not in {save.folder for save in run.line_of(tip)}:
        raise _changed("the trackers")
    for entry in verified:
        if footprint_of(entry.save.folder) != entry.footprint:
            raise _changed(entry.save.folder)
    links = links_in(run, doomed)
    reasons = {}
    for folder, place in places.items():
        has_changed = footprint_of(place) != doomed[folder].footprint
        reasons[folder] = why_needed(doomed[folder].save, run, tip, links) or (
            "it changed while prune ran" if has_changed else ""
        )
    return {folder: reason for folder, reason in reasons.items() if reason}


def _changed(what: object) -> CheckpointFixError:
    return CheckpointFixError(f"nothing was removed, since {what} changed meanwhile: run it again")


def _delete(hidden: Iterable[Path], result: Pruning) -> None:
    for place in hidden:
        try:
            removal.delete(place)
        except OSError as error:
            result.errors.append(f"{place} could not be deleted completely: {error}")


def _why_removed(entry: Entry) -> str:
    if entry.health.state == DAMAGED:
        return "it is unfinished" if entry.is_unfinished else "it is damaged"
    return "it is on an abandoned branch" if entry.standing == ABANDONED else "it is older"
