"""`list`: a run's iterations, and what else its saves have left."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from ...runtime.disk import ancestry
from ...runtime.disk.rollback import SET_ASIDE
from ...runtime.disk.run_folder import RunFolder
from ...runtime.disk.saves import Save, is_trackable
from ...runtime.disk.unfinished import names_in_folder
from ...runtime.paths import STAGING, TEMPORARY
from ...runtime.wording import some_of
from ..workers import Team
from .footprint import footprint_of
from .health import DAMAGED, INTERRUPTED, UNREADABLE
from .removal import is_half_removed
from .standing import UNKNOWN
from .survey import Entry, Survey, survey

GONE, UNFINISHED = "gone", "unfinished"  # The kinds of damage that have a word of their own here.


def list_run(run: RunFolder, team: Team) -> dict[str, Any]:
    found = survey(run, team)
    by_id = {save.record.id: save for save in run.saves if save.record}
    return {
        "path": str(run.root),
        "tracked": str(found.tip.folder) if found.tip and run.named else None,
        "iterations": [_row(entry, run, by_id) for entry in reversed(found.entries)],
        "leftovers": [_sized(path, kind) for path, kind in _leftovers(found)],
        "problems": [*found.problems, *_damage(found)],
        "notes": list(_notes(found)),
    }


def _row(entry: Entry, run: RunFolder, by_id: dict[str, Save]) -> dict[str, Any]:
    save, health = entry.save, entry.health
    is_there = os.path.lexists(save.folder)
    return {
        "path": str(save.folder),
        "iteration": save.iteration,
        "persistent": save.folder.parent == run.root,
        "time": _date(save.written) if is_there else None,
        "bytes": entry.footprint.size,
        "parent": _parent(save, run, by_id),
        "optimizer": health.has_optimizer,
        "health": (UNFINISHED if entry.is_unfinished else health.state) if is_there else GONE,
        "reason": health.reason,
        "standing": entry.standing,
        "trackers": [str(file) for file, folder in run.named.items() if folder == save.folder],
        "link": os.readlink(save.folder) if os.path.islink(save.folder) else None,
    }


def _parent(save: Save, run: RunFolder, by_id: dict[str, Save]) -> dict[str, str | None]:
    if not (record := save.record):
        return {"path": None, "state": UNKNOWN}
    if not record.parent:
        return {"path": None, "state": "none"}
    path = Path(os.path.normpath(save.folder / record.parent))
    if not os.path.isdir(path):
        moved = by_id.get(record.parent_id) if record.parent_id else None
        return {"path": str(moved.folder if moved else path), "state": "there" if moved else GONE}
    if theirs := run.save_at(path).record:
        is_replaced = theirs.id != record.parent_id
    else:  # It never had a record, or has lost it, or stock has saved over it.
        is_replaced = bool(record.parent_id) and ancestry.is_overwritten(path)
    return {"path": str(path), "state": "replaced" if is_replaced else "there"}


def _leftovers(found: Survey) -> Iterator[tuple[Path, str]]:
    for entry in reversed(found.entries):
        if entry.is_unfinished:
            yield entry.save.folder, UNFINISHED
        elif entry.health.state != INTERRUPTED:  # Then the staging folder is a part of the save.
            for path in sorted(entry.footprint.temporary):
                yield path, "staging" if path.name.startswith(STAGING) else "temporary"
    for path in (home / name for home in found.run.homes for name in names_in_folder(home)):
        if is_half_removed(path):
            yield path, "half-removed"
        elif path.name.startswith(TEMPORARY):
            yield path, "temporary"
        elif path.name.startswith(SET_ASIDE):
            yield path, "set-aside"


def _sized(path: Path, kind: str) -> dict[str, Any]:
    return {"path": str(path), "kind": kind, "bytes": footprint_of(path).size}


def _damage(found: Survey) -> Iterator[str]:
    """An unfinished save that no tracker names is only a leftover."""
    named = set(found.run.named.values())
    for entry in reversed(found.entries):
        is_leftover = entry.is_unfinished and entry.save.folder not in named
        is_bad = entry.health.state in (DAMAGED, UNREADABLE)
        if is_bad and not is_leftover and os.path.lexists(entry.save.folder):
            yield entry.health.reason


def _notes(found: Survey) -> Iterator[str]:
    run = found.run
    for home in run.homes:
        named = {file.name: to.name for file, to in run.named.items() if file.parent == home}
        if len(set(named.values())) > 1:
            both = ", and ".join(f"{file} names {name}" for file, name in named.items())
            yield f"The trackers in {home} disagree: {both}."
    for entry in reversed(found.entries):
        if entry.health.reason and entry.health.state not in (DAMAGED, UNREADABLE):
            yield f"{entry.health.reason}."
        yield from entry.health.map_flaws
    finished = (entry.save for entry in found.entries if not entry.is_unfinished)
    if unrecorded := [s.folder.name for s in finished if not s.record and os.path.isdir(s.folder)]:
        yield f"The ancestry is unknown where a save has no record: {some_of(unrecorded)}."
    names = (name for home in run.homes for name in names_in_folder(home))
    if odd := [name for name in names if name.startswith("iter_") and not is_trackable(name)]:
        yield f"No tracker can name these, so they are not listed: {some_of(odd)}."


def _date(seconds: float) -> str | None:
    try:
        return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
    except (OverflowError, OSError, ValueError):  # No calendar has it.
        return None
