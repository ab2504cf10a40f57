"""Saves into a hidden folder, so that the old checkpoint stays whole until the new one is."""

import contextlib
import itertools
import os
import pickle
import shutil
import weakref
from pathlib import Path
from typing import Any

from . import journal
from .durable import sync
from .errors import CheckpointFixError, Damaged
from .index import check_files, check_index
from .layout import INDEX, STAGING, is_local
from .ranks import failing_together, findings, from_first_rank, own_files
from .report import warn

_numbers = itertools.count()
_in_background: "weakref.WeakSet[StagedSave]" = weakref.WeakSet()


class StagedSave:
    """Every rank makes one, writes to `folder`, and publishes."""

    def __init__(
        self, checkpoint: Any, backend: str, has_index: bool = True, or_in_place: bool = True
    ) -> None:
        self.folder, self._has_index = checkpoint, has_index
        self._staging: Path | None = None
        self._number = next(_numbers)
        self._superseded = False
        if not is_local(checkpoint) or backend != "torch_dist":
            return
        name = from_first_rank(lambda: _begin(Path(checkpoint)))
        with contextlib.suppress(OSError):  # Only to end NFS's memory of the folder's absence.
            os.makedirs(checkpoint)
        staging = Path(checkpoint).resolve() / name
        if not findings(not staging.is_dir()):
            self._staging = staging
            self.folder = str(staging) if isinstance(checkpoint, str) else staging
        else:
            from_first_rank(staging.rmdir)
            problem = f"not every rank sees the same folder {checkpoint}"
            if not or_in_place:
                raise CheckpointFixError(f"{problem}. Save to a shared file system")
            warn(
                f"{problem}, so it is written in place, and a kill during the save would damage "
                "it. Save to a shared file system"
            )

    def publish_after(self, request: Any) -> None:
        _in_background.add(self)
        request.finalize_fns.append(self.publish)

    def publish(self) -> None:
        if staging := self._staging:
            names = own_files(staging)
            with failing_together():  # Megatron's writers sync before they flush their buffers.
                for name in names:
                    sync(staging / name)
            from_first_rank(lambda: self._commit(staging))

    def _commit(self, staging: Path) -> None:
        _in_background.discard(self)
        if not self._superseded:
            if self._has_index:
                _require_complete(staging)
            journal.commit(staging)
            for other in _in_background:
                if other._staging and other._staging.parent == staging.parent:
                    other._superseded |= other._number < self._number
        _clear_leftovers(staging.parent)


def _begin(folder: Path) -> str:
    _clear_leftovers(folder)
    # A new name, since the writers of a killed job may still be at work in the old one.
    name = STAGING + os.urandom(6).hex()
    (folder / name).mkdir()
    return name


def _clear_leftovers(folder: Path) -> None:
    needed = {save._staging.name for save in _in_background if save._staging}
    if interrupted := journal.read_journal(folder):
        needed.add(interrupted.staging)
    for name in os.listdir(folder):
        if name.startswith(STAGING) and name not in needed:
            # What cannot be removed only takes space, and must not cost the new checkpoint.
            shutil.rmtree(folder / name, ignore_errors=True)


def _require_complete(staging: Path) -> None:
    """Errors in torch's writer threads are lost, and saves in flight can swap their results."""
    with (staging / INDEX).open("rb") as file:
        index = pickle.load(file)  # This rank has just written it.
    try:
        check_index(index, staging / INDEX)
        check_files(index, staging)
    except Damaged as error:
        raise CheckpointFixError(
            f"a writer failed, so {staging.parent} is left as it was. The log above may have the "
            f"cause, such as a full disk. The sign: {error}"
        ) from None
