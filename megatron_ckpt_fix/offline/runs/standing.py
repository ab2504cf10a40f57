"""How each save of a run is related to the one that the next launch resumes from."""

from pathlib import Path

from ...runtime.disk.run_folder import RunFolder
from ...runtime.disk.saves import Save

TRACKED, ANCESTOR, ABANDONED = "tracked", "ancestor", "abandoned"
UNTRACKED = "untracked"  # Later than the tracked one, so a tracker may be about to name it.
UNKNOWN = "unknown"


def standings(run: RunFolder, tip: Save) -> dict[Path, str]:
    """Of the saves that are there, and of those that a tracker names."""
    line = {save.folder for save in run.line_of(tip)}
    named, record, last = set(run.named.values()), run.record_of(tip), run.last_recorded
    is_recorded = bool(tip.record) or any(head.folder == tip.folder for head in run.heads)

    def by_ancestry(save: Save) -> str:
        if save.folder == tip.folder:
            return UNTRACKED
        if save.folder in line:
            return ANCESTOR if run.is_known(save, tip) else UNKNOWN
        if not (save.record and last and last.record):
            return UNKNOWN
        is_later = save.record.descends_from(record) or save.written > tip.written
        if is_later and last.record.descends_from(save.record):
            return UNTRACKED
        return ABANDONED if is_recorded and run.is_known(save, tip) else UNKNOWN

    found = {save.folder: by_ancestry(save) for save in (*map(run.save_at, named), *run.saves)}
    return found | {folder: TRACKED for folder in named if found[folder] != ABANDONED}
