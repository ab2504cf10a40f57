"""Tells from a folder's files that a save never finished, or has left something behind."""

import os
from pathlib import Path

from .errors import Damaged
from .layout import COMMON, COMMON_KEY, CONFIG, INDEX, SHARD, SIDECAR, STAGING, AnyPath, is_local
from .neighbours import naming_alternative


def refuse_unfinished(checkpoint: AnyPath) -> None:
    """Without metadata.json, the loops would take the folder for another format."""
    if not (is_local(checkpoint) and os.path.isdir(checkpoint)):
        return
    folder = Path(os.path.realpath(checkpoint))
    if not (folder / CONFIG).exists() and was_begun(folder):
        with naming_alternative(folder.parent, folder):
            raise Damaged(f"{folder} is an unfinished save: {folder / CONFIG} is missing")


def holds_common_state(checkpoint: AnyPath) -> bool:
    """Whether the index lists it, so that a common.pt can only be an older save's."""
    index = Path(checkpoint, INDEX)
    return is_local(checkpoint) and index.is_file() and COMMON_KEY.encode() in index.read_bytes()


def was_begun(folder: Path) -> bool:
    names = os.listdir(folder)
    if COMMON in names or SIDECAR in names or not names:
        return True
    if INDEX in names:  # torch's own formats have no metadata.json.
        return holds_common_state(folder)
    is_legacy = any(name.startswith("mp_rank_") for name in names)
    return not is_legacy and any(name.startswith(STAGING) or SHARD.match(name) for name in names)
