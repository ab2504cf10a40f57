"""Tells from a folder's files that a save never finished, or has left something behind."""

import os
from pathlib import Path

from ..paths import COMMON, INDEX, SHARD, SIDECAR, STAGING, AnyPath, is_local
from . import first_save, index_file


def holds_common_state(checkpoint: AnyPath) -> bool:
    """Whether the index lists it, so that a common.pt can only be an older save's."""
    index = Path(checkpoint, INDEX)
    return is_local(checkpoint) and index.is_file() and index_file.summary(index).lists_common_state


def was_begun(folder: Path) -> bool:
    names = names_in_folder(folder)
    if any(name.startswith("mp_rank_") for name in names):  # The loops load the legacy format.
        return False
    if COMMON in names or SIDECAR in names or first_save.is_uncommitted(names):
        return True
    if INDEX in names:  # torch's own formats have no metadata.json.
        return holds_common_state(folder)
    return any(name.startswith(STAGING) or SHARD.match(name) for name in names)


def names_in_folder(folder: Path) -> list[str]:
    """Empty if it cannot be listed, which a load does not need."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
