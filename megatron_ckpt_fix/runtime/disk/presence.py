"""Whether a save is there at all, in any format."""

import os
from collections.abc import Sequence

from ..errors import CheckpointFixError, Damaged
from ..paths import TEMPORARY
from . import ancestry, first_save
from .saves import Save


def require_present(save: Save) -> None:
    """Raises `Damaged` only on proof: what a link points to may just not be mounted."""
    folder = save.folder
    if not folder.is_symlink() and not folder.exists():
        raise Damaged(f"{folder} is gone")
    paths = [folder, *(folder.iterdir() if folder.is_dir() else ())]
    if broken := next((path for path in paths if path.is_symlink() and not path.exists()), None):
        raise CheckpointFixError(f"{broken} is a link to {os.readlink(broken)}, which is not there")
    if not folder.is_dir():
        raise Damaged(f"{folder} is not a folder")
    if is_only_begun(save):
        raise Damaged(f"{folder} is an unfinished save: it was never committed")
    if lacking := _lacking(save):
        raise Damaged(f"{folder} is an unfinished save: {folder / lacking[0]} is missing")


def none_ever_finished(saves: Sequence[Save]) -> bool:
    """For a run without a tracker: whether all that it holds is its first save, cut off."""
    heads = {home: ancestry.read_head(home) for home in {save.folder.parent for save in saves}}
    tracked_once = {home / head.name for home, head in heads.items() if head}
    emptied = [save for save in saves if save.folder.is_dir() and not os.listdir(save.folder)]
    if len(emptied) > 1 or any(save.folder in tracked_once for save in saves):
        return False  # As after a purge of old files.
    left = [save for save in saves if not is_only_begun(save)]
    return not left or (len(left) == 1 and bool(_lacking(left[0])) and _is_first(left[0]))


def is_only_begun(save: Save) -> bool:
    names = os.listdir(save.folder) if save.folder.is_dir() else [save.folder.name]
    return all(name.startswith(TEMPORARY) for name in names) or first_save.is_uncommitted(names)


def _lacking(save: Save) -> list[str]:
    expected = save.record.files if save.record else ()
    return [name for name in expected if not (save.folder / name).exists()]


def _is_first(save: Save) -> bool:
    """It may have come from a pretrained checkpoint, which is not beside it."""
    record = save.record
    return bool(record and record.line.get(record.branch) == 1 and record.parent.count("/") != 1)
