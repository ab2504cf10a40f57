"""A load's first look at a folder, where a save may have been cut off while it moved its files."""

import functools
import json
from pathlib import Path

from ..disk import remembered
from ..disk.journal import Journal, finish_interrupted_save, read_journal
from ..once import once_for_the_job
from ..paths import AnyPath, is_local


def finish_save_once(checkpoint: AnyPath) -> None:
    """Any ranks may call this. One of them moves the files, and the others wait for it."""
    if not is_local(checkpoint):
        return
    remembered.start(checkpoint)
    if journal := journal_in(Path(checkpoint)):
        finish = functools.partial(finish_interrupted_save, checkpoint)
        once_for_the_job(f"finish {journal.staging}", finish)
        finish()  # Nothing is left to do, unless this rank has another copy of the folder.


def journal_in(folder: Path) -> Journal | None:
    """As `read_journal`, without opening an ordinary metadata.json once more."""
    try:
        content = remembered.config(folder)
        if content is None or "sharded_backend" in json.loads(content):
            return None
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return None
    return read_journal(folder)
