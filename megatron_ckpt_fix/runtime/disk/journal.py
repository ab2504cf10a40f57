"""Moves a finished save from its staging folder into the checkpoint's folder.

Many files cannot be renamed at once. So one rename, of a journal over metadata.json, decides that
the new checkpoint counts. What follows can be repeated, by whoever comes next.
"""

import contextlib
import json
import os
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from .. import kinds
from ..errors import CheckpointFixError, Damaged, require_version
from ..log import log_warning
from ..paths import (
    COMMON,
    CONFIG,
    MANIFEST,
    SHARD,
    STAGING,
    AnyPath,
    is_local,
    is_plain_name,
    is_sidecar,
)
from .durable import replacing, sync
from .permissions import is_read_only

# Stock Megatron fails on this file, and some releases print the key.
_KEY = "interrupted_save_to_be_finished_by_megatron_ckpt_fix"
_VERSION = 1
_AS_STOCK = (
    "Stock Megatron cannot load it either: MEGATRON_CKPT_FIX_DISABLE=save-overwrites-in-place "
    "leaves the folder to it"
)


class Journal(NamedTuple):
    staging: str
    files: list[str]


def commit(folder: Path, journal: Journal) -> None:
    """Its files must have been synced. From here on they are the checkpoint, once `move`d."""
    sync(folder / journal.staging)
    sync(folder)
    with replacing(folder / CONFIG, follow_link=False) as temporary:
        Path(temporary).write_text(json.dumps({_KEY: _VERSION, **journal._asdict()}))


def move(folder: Path, journal: Journal, moved: Container[str] = ()) -> None:
    """`moved` has the files that are known to be in place."""
    staging = folder / journal.staging
    if not (staging / CONFIG).exists():
        if read_journal(folder) == journal:
            raise Damaged(
                f"{staging} is missing, and held a part of the interrupted save {folder}. "
                + _AS_STOCK
            )
        return  # Another rank has finished.
    for name in journal.files:
        if name != CONFIG and name not in moved:
            with contextlib.suppress(FileNotFoundError):  # It has been moved already.
                os.replace(staging / name, folder / name)
    for name in set(os.listdir(folder)) - set(journal.files):
        if is_sidecar(name):  # They would contradict the new files.
            (folder / name).unlink(missing_ok=True)
        elif name in (COMMON, MANIFEST) or SHARD.match(name):
            remove_outdated(folder / name)
    sync(folder)
    with contextlib.suppress(FileNotFoundError):
        os.replace(staging / CONFIG, folder / CONFIG)
    sync(folder)
    with contextlib.suppress(OSError):  # The next save clears it.
        staging.rmdir()


def finish_interrupted_save(checkpoint: AnyPath) -> None:
    """Any number of ranks may do this at once."""
    if is_local(checkpoint) and (journal := read_journal(Path(checkpoint))):
        try:
            move(Path(checkpoint), journal)
        except OSError as error:
            raise CheckpointFixError(
                f"a save to {checkpoint} was interrupted while its files were moved into place, "
                f"and that cannot be finished: {error}. Nothing is lost: load it once with write "
                f"access, or load a copy that includes the hidden folder {journal.staging}. "
                + _AS_STOCK
            ) from error


def read_journal(folder: Path) -> Journal | None:
    try:
        found = json.loads((folder / CONFIG).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):  # Not a journal.
        return None
    if not (isinstance(found, dict) and _KEY in found):
        return None
    require_version(found[_KEY], _VERSION, folder / CONFIG, advice=f". {_AS_STOCK}")
    staging, files = found.get("staging"), found.get("files")
    is_valid = isinstance(files, list) and all(map(is_plain_name, [staging, *files]))
    if not (is_valid and str(staging).startswith(STAGING)):
        raise Damaged(
            f"{folder / CONFIG} is damaged: it does not list an interrupted save's files. "
            + _AS_STOCK
        )
    return Journal(str(staging), list(files or ()))


def remove_outdated(file: Path) -> None:
    """For a file of an older save. Stock leaves those, so one that stays fails no save."""
    try:
        if not is_read_only(file):
            file.unlink(missing_ok=True)
    except OSError as error:
        log_warning(
            f"a file of an older save could not be removed, and can be deleted: {error}",
            kinds.STORAGE,
        )
