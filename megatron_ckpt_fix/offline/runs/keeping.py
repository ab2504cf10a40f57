"""Which of a run's checkpoints `prune` keeps, and why. Whatever is in doubt stays."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...runtime.disk.run_folder import RunFolder
from ...runtime.disk.saves import Save, folder_of
from ...runtime.disk.unfinished import names_in_folder, was_begun
from ...runtime.paths import STAGING
from .folder import is_step_folder
from .footprint import footprint_of, places_behind
from .health import DAMAGED, INTERRUPTED, UNREADABLE, UNVERIFIED, WHOLE
from .single_files import is_legacy
from .standing import ABANDONED, ANCESTOR
from .survey import Entry, Survey

_RECENT = 3600  # Seconds. A save that has written nothing for so long is not running.


class Links(NamedTuple):
    needing: dict[Path, Path]  # By save, a link from outside it that leads to it or through it.
    unreadable: list[Path]  # Folders that may hide more.


class Keeper:
    def __init__(self, found: Survey, tip: Save, keep: int, every: int | None) -> None:
        run = found.run
        self._run, self._tip, self._keep, self._every = run, tip, keep, every
        self._line = {save.folder for save in run.line_of(tip)}
        self._branches = set(run.record_of(tip).line)
        self._tip_changed = next(
            entry.footprint.changed for entry in found.entries if entry.save.folder == tip.folder
        )
        self.links = links_in(run, (save.folder for save in run.saves))
        whole = [
            e for e in found.entries if e.save.folder in self._line and e.health.state == WHOLE
        ]
        whole.sort(key=lambda entry: entry.save.folder != tip.folder)
        # The loop deletes non-persistent ones, and no run goes on exactly without an optimizer.
        # So neither may push out a better checkpoint, and each sort has its own newest N.
        lasting = [entry for entry in whole if entry.save.folder.parent == run.root]
        sorts = [whole, lasting]
        sorts += [[entry for entry in sort if entry.health.has_optimizer] for sort in sorts]
        self._newest = {entry.save.folder for sort in sorts for entry in sort[:keep]}
        self._oldest_kept = _number(whole[keep - 1].save) if len(whole) >= keep else -1
        relied_on = {*resume_points(run, tip), *(sort[0].save.folder for sort in sorts if sort)}
        self.to_verify = [entry for entry in found.entries if entry.save.folder in relied_on]

    def reason(self, entry: Entry) -> str:
        """Empty if it may go."""
        return (
            why_needed(entry.save, self._run, self._tip, self.links)
            or self._why_wanted(entry.save)
            or self._why_perhaps_running(entry)
            or self._why_not_ours(entry)
            or self._why_perhaps_of_use(entry)
        )

    def _why_wanted(self, save: Save) -> str:
        if save.folder in self._newest:
            return f"it is among the newest {self._keep}"
        if self._every and _number(save) % self._every == 0:
            return f"it is a multiple of {self._every}"
        return ""

    def _why_perhaps_running(self, entry: Entry) -> str:
        footprint = entry.footprint
        if any(path.name.startswith(STAGING) for path in footprint.temporary):
            return "it has a staging folder, so its save may be running"
        if entry.health.state == INTERRUPTED:
            return "it has a journal, so its save may be running"
        if entry.save.folder not in self._line and entry.save.written > self._tip.written:
            return "it was written after the tracked one"
        if footprint.changed > time.time() - _RECENT:
            is_later = footprint.changed > self._tip_changed and entry.standing != ANCESTOR
            if is_later or entry.health.state == DAMAGED:
                return "it was written in the last hour, so its save may be running"
        return ""

    def _why_not_ours(self, entry: Entry) -> str:
        folder = entry.save.folder
        if os.path.realpath(folder) != str(folder):
            return "it is a link" if folder.is_symlink() else "it is in a linked folder"
        if entry.health.state == UNREADABLE:
            return "it could not be read"
        if not _is_recognised(entry):
            return "it is not recognised as a checkpoint"
        if any(home.is_relative_to(folder) for home in self._run.homes):
            return "it holds the run's other checkpoints"
        if not entry.footprint.is_removable:
            return "it is partly read-only, unreadable or on another file system"
        return ""

    def _why_perhaps_of_use(self, entry: Entry) -> str:
        """It may be one of the newest N, but for a lost record or damage that can be mended."""
        record = entry.save.record
        # With no save in common, the job may have resumed in a way that we did not see.
        has_forked = record and not self._branches.isdisjoint(record.line)
        if (entry.standing == ABANDONED and has_forked) or _number(entry.save) < self._oldest_kept:
            return ""
        flaw = "damaged" if entry.health.state == DAMAGED else "perhaps an ancestor"
        return f"it is {flaw}, and not older than the newest {self._keep}"


def why_needed(save: Save, run: RunFolder, tip: Save, links: Links) -> str:
    """The reasons that a job or a person can bring about without touching the save itself."""
    if save.folder in run.named.values():
        return "a tracker names it"
    if save.iteration is None:
        return "it is the release"
    # A job saves only above where it resumed, so it is never about to enter a folder below that.
    if save.iteration > min(_number(run.save_at(each)) for each in resume_points(run, tip)):
        return "it is above the tracked one, where a job may save"
    if link := links.needing.get(save.folder):
        return f"the link {link} leads to it"
    return ""


def resume_points(run: RunFolder, tip: Save) -> set[Path]:
    """Two trackers may disagree, and releases read different ones."""
    return {tip.folder, *(to for file, to in run.named.items() if file.parent == tip.folder.parent)}


def links_in(run: RunFolder, folders: Iterable[Path]) -> Links:
    """Those that need one of these folders, which may be out of sight for the moment."""
    by_place = {Path(os.path.realpath(each.parent), each.name): each for each in folders}
    # What a linked iteration points to may in turn have links that lead back into the run.
    linked = (save.folder for save in run.saves if os.path.islink(save.folder))
    tops = {Path(os.path.realpath(top)) for top in (*run.homes, *linked, run.root / "release")}
    found = Links({}, [])
    for top in sorted(top for top in tops if tops.isdisjoint(top.parents)):
        footprint = footprint_of(top)
        found.unreadable.extend(footprint.unreadable)
        for link in footprint.links:
            for place in places_behind(link):
                if place in by_place and not link.is_relative_to(place):
                    found.needing.setdefault(by_place[place], link)
    return found


def _is_recognised(entry: Entry) -> bool:
    folder = entry.save.folder
    if entry.health.state == UNVERIFIED or folder != folder_of(folder.parent, _number(entry.save)):
        return False
    if entry.health.state == WHOLE or entry.save.record or not names_in_folder(folder):
        return True
    return was_begun(folder) or is_legacy(folder) or is_step_folder(folder)


def _number(save: Save) -> int:
    return -1 if save.iteration is None else save.iteration
