"""A save that has overtaken an asynchronous first save to the same folder.

It is committed at once. But the writers of the first would write into its files, so those stay
staged until that save has ended, has failed, or is dropped.
"""

import os
from pathlib import Path

from .. import kinds
from ..disk import journal
from ..disk.journal import Journal
from ..errors import CheckpointFixError
from ..log import log_warning
from ..paths import CONFIG
from .provenance import copy_to_head


class Overtaker:
    """Only rank 0 has one."""

    def __init__(self, checkpoint: Path, folder: Path, committed: Journal) -> None:
        self._checkpoint, self._folder, self._journal = checkpoint, folder, committed
        self._process = os.getpid()
        log_warning(
            f"an earlier asynchronous save to {folder} has not been finalised. This save is "
            "complete, but do not load it until that one has ended, or its request is dropped",
            kinds.STORAGE,
        )

    def require_untouched(self) -> None:
        if not self._is_staged():
            raise OSError(
                "a later save to it was loaded while this one was still being written, so the "
                "folder may hold files of both. Save again"
            )

    def move_into_place(self) -> None:
        """Nobody waits for it, and nothing is lost if it fails, so it only warns."""
        try:
            is_overwritten = journal.read_journal(self._folder) != self._journal
            if os.getpid() == self._process and self._is_staged():  # Not in a forked child.
                if is_overwritten:  # By a framework's own `save_config`.
                    journal.commit(self._folder, self._journal)
                journal.move(self._folder, self._journal)
                copy_to_head(self._checkpoint)
        except (OSError, CheckpointFixError) as error:
            text = f"the next load will have to finish the save to {self._folder}: {error}"
            log_warning(text, kinds.STORAGE)

    def _is_staged(self) -> bool:
        return (self._folder / self._journal.staging / CONFIG).exists()
