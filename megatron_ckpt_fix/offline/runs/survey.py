"""What `list` and `prune` both need to know of a run: each save's size, health and standing."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...runtime.disk.run_folder import BOTH_TRACKERS, RunFolder
from ...runtime.disk.saves import Save
from ...runtime.errors import CheckpointFixError
from ...runtime.paths import TRACKER
from ..processes import run_batch
from ..workers import Team
from .footprint import Footprint, footprint_of
from .health import DAMAGED, Health, health_of
from .standing import UNKNOWN, standings

_BATCH = 16
_SMALL_INDEX = 4 << 20  # Larger ones are read one at a time, since they take much memory.


class Entry(NamedTuple):
    save: Save
    standing: str
    health: Health  # By the quick check.
    footprint: Footprint

    @property
    def is_unfinished(self) -> bool:
        return self.health.state == DAMAGED and " is an unfinished save: " in self.health.reason


class Survey(NamedTuple):
    run: RunFolder
    tip: Save | None
    problems: list[str]  # Why the trackers do not lead to a folder that is there.
    entries: list[Entry]  # The newest first. A folder that a tracker names may be gone.


def survey(run: RunFolder, team: Team) -> Survey:
    releases = (home / "release" for home in run.homes if os.path.isdir(home / "release"))
    others = {*run.named.values(), *releases} - {save.folder for save in run.saves}
    saves = [*run.saves, *map(run.save_at, sorted(others))]
    if not (saves or run.garbled):
        raise CheckpointFixError(
            f"{run.root} is not a run's folder: it has no iteration or tracker"
        )
    saves.sort(key=lambda save: -1 if save.iteration is None else save.iteration, reverse=True)
    tip, problems = tip_and_problems(run)
    found = standings(run, tip) if tip else {}
    footprints = [footprint_of(save.folder) for save in saves]
    health = _quick_health(saves, footprints, team)
    entries = [
        Entry(save, found.get(save.folder, UNKNOWN), health[save.folder], footprint)
        for save, footprint in zip(saves, footprints, strict=True)
    ]
    return Survey(run, tip, problems, entries)


def tip_and_problems(run: RunFolder) -> tuple[Save | None, list[str]]:
    problems = list(run.garbled.values())
    has_tracker = any(os.path.lexists(run.root / name) for name in BOTH_TRACKERS)
    if not has_tracker and any(save.folder.parent == run.root for save in run.saves):
        problems.append(f"{run.root / TRACKER} is missing")
    try:
        tip = run.tip()
    except CheckpointFixError as error:  # No tracker helps, and the saves leave a choice.
        return None, [*problems, str(error)]
    if not tip:
        return None, problems
    problems += filter(None, tip.problem.split("; "))
    for tracker, folder in run.named.items():
        # A tracker of non-persistent checkpoints that the run has passed is never followed.
        if tracker.parent in (run.root, tip.save.folder.parent) and not os.path.lexists(folder):
            problems.append(f"{tracker} names {folder.name}, which is gone")
    return tip.save, list(dict.fromkeys(problems))


def _quick_health(
    saves: Sequence[Save], footprints: Sequence[Footprint], team: Team
) -> dict[Path, Health]:
    def health(save: Save) -> tuple[Path, Health]:
        return save.folder, health_of(save, Team(), quick=True)

    small = [s for s, f in zip(saves, footprints, strict=True) if f.index_size <= _SMALL_INDEX]
    batches = [small[at : at + _BATCH] for at in range(0, len(small), _BATCH)]
    results = team.map("Checking", lambda batch: run_batch(health, batch), batches)
    found = dict(itertools.chain(*results))
    large = [save for save in saves if save.folder not in found]
    return found | dict(map(health, team.in_turn("Checking", large)))
