"""Saves into a hidden folder, so that the old checkpoint stays whole until the new one is."""

import contextlib
import errno
import itertools
import os
import pickle
import shutil
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import kinds, report
from ..collectives import all_gather_nonempty, broadcast_from_rank_0, rank
from ..disk import journal, permissions
from ..disk.durable import sync
from ..disk.index import check_files, check_index
from ..errors import CheckpointFixError, Damaged
from ..log import warn
from ..paths import (
    ANCESTRY,
    COMMON,
    CONFIG,
    INDEX,
    MANIFEST,
    SHARD,
    STAGING,
    is_local,
    is_sidecar,
    storage_client,
)
from .leftovers import clear_leftovers, discarding_on_error
from .provenance import copy_to_head
from .shard_owners import scatter_file_names
from .write_errors import write_and_all_gather_errors, write_on_rank_0_and_broadcast

_AS_STOCK = (
    "To write in place as stock does, set MEGATRON_CKPT_FIX_DISABLE=save-overwrites-in-place"
)
_numbers = itertools.count()
_in_background: "weakref.WeakSet[StagedSave]" = weakref.WeakSet()


class StagedSave:
    """Every rank makes one, writes to `folder`, and publishes.

    `or_in_place` is for Megatron's saves, which can fall back on what stock does. Only those are
    reported from here.
    """

    def __init__(
        self, checkpoint: Any, backend: str, has_index: bool = True, or_in_place: bool = True
    ) -> None:
        self.folder, self._has_index = checkpoint, has_index
        self._checkpoint, self._or_in_place = checkpoint, or_in_place
        self._timer = report.Timer("save", backend)
        self._is_asynchronous = False
        self._staging: Path | None = None
        self._number = next(_numbers)
        self._superseded = False
        if not is_local(checkpoint) or backend != "torch_dist":
            return
        name = write_on_rank_0_and_broadcast(lambda: self._begin(Path(checkpoint)), self._explain)
        if not name:
            _warn_of_writing_in_place(
                f"{checkpoint} holds links, or files of another user or group",
                "Remove them, or save to a new folder",
            )
            return
        with contextlib.suppress(OSError):  # Only to end NFS's memory of the folder's absence.
            os.makedirs(checkpoint)
        staging = Path(checkpoint).resolve() / name
        if not all_gather_nonempty(not os.path.isdir(staging)):
            self._staging = staging
            self.folder = str(staging) if isinstance(checkpoint, str) else staging
            if rank() == 0:  # For a refusal between the steps that clear up after themselves.
                weakref.finalize(self, _remove_if_unused, staging, os.getpid()).atexit = False
        else:
            broadcast_from_rank_0(staging.rmdir)
            problem = f"not every rank sees the same folder {checkpoint}"
            if not or_in_place:
                raise CheckpointFixError(f"{problem}. Save to a shared file system")
            _warn_of_writing_in_place(problem, "Save to a shared file system")

    def publish_after(self, request: Any) -> None:
        self._is_asynchronous = True
        if self._staging:
            _in_background.add(self)
            discarding = discarding_on_error(self._staging)
            request.finalize_fns[:] = map(discarding, list(request.finalize_fns))
        request.finalize_fns.append(self.publish)

    def publish(self) -> None:
        if staging := self._staging:
            with discarding_on_error(staging):
                names = scatter_file_names(staging)
                # Megatron's writers sync before they flush their buffers.
                write_and_all_gather_errors(lambda: _sync_all(staging, names), self._explain)
            write_on_rank_0_and_broadcast(lambda: self._commit(staging), self._explain)
        if self._or_in_place:
            self._timer.finish(self._checkpoint, asynchronous=self._is_asynchronous)

    def _begin(self, folder: Path) -> str | None:
        """Gives the staging folder's name, or None if the old files have to be written into."""
        folder.mkdir(parents=True, exist_ok=True)  # A release that refuses this has done so.
        _clear_leftovers(folder)
        listed = os.listdir(folder)
        old = self._kept(n for n in listed if n in (COMMON, CONFIG, MANIFEST) or SHARD.search(n))
        _require_writable(folder, self._kept([CONFIG]))  # The others' turn comes at the commit.
        written = [name for name in old if not permissions.is_read_only(folder / name)]
        if self._or_in_place and not permissions.are_replaceable(folder, written):
            _require_writable(folder, old)
            return None
        # A new name, since the writers of a killed job may still be at work in the old one.
        name = STAGING + os.urandom(6).hex()
        (folder / name).mkdir(permissions.mode_to_hide(folder / each for each in old))
        return name

    def _commit(self, staging: Path) -> None:
        _in_background.discard(self)
        try:
            if self._superseded:
                return
            if self._has_index:
                self._require_complete(staging)
            self._pass_on_permissions(staging)
            journal.commit(staging)
            copy_to_head(self._checkpoint)
            for other in _in_background:
                if other._staging and other._staging.parent == staging.parent:
                    other._superseded |= other._number < self._number
        finally:
            _clear_leftovers(staging.parent)  # This save's too, unless the journal needs it.

    def _kept(self, names: Iterable[str]) -> list[str]:
        """Those that stock writes into. It renames the index into place, and MSC every file."""
        if not self._or_in_place:
            return list(names)
        return [] if storage_client() else [name for name in names if name != INDEX]

    def _pass_on_permissions(self, staging: Path) -> None:
        folder, names = staging.parent, self._kept(os.listdir(staging))
        _require_writable(folder, itertools.filterfalse(is_sidecar, names))
        for name in names:
            # Stock has no sidecars, so nobody will have thought of theirs.
            like = CONFIG if is_sidecar(name) else name
            permissions.pass_on(folder / like, staging / name)

    def _require_complete(self, staging: Path) -> None:
        """Errors in torch's writer threads are lost, and saves in flight can swap their results."""
        with (staging / INDEX).open("rb") as file:
            index = pickle.load(file)  # This rank has just written it.
        try:
            check_index(index, staging / INDEX)
            check_files(index, staging)
        except Damaged as error:
            raise OSError(
                f"a writer failed, so {staging.parent} is left as it was. The log above may have "
                f"the cause, such as a full disk. The failure showed here: {error}"
            ) from None

    def _explain(self, problem: str) -> str:
        text = f"cannot save to {self._checkpoint}: {problem}"
        return f"{text}. {_AS_STOCK}" if self._or_in_place else text


def _require_writable(folder: Path, names: Iterable[str]) -> None:
    """A rename would replace a file that has been protected from just that."""
    for name in sorted(names):
        if permissions.is_read_only(folder / name):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(folder / name))


def _sync_all(folder: Path, names: list[str]) -> None:
    for name in names:
        sync(folder / name)


def _remove_if_unused(folder: Path, process: int) -> None:
    if os.getpid() == process:  # Not in a forked child.
        with contextlib.suppress(OSError):
            if set(os.listdir(folder)) <= {ANCESTRY}:
                shutil.rmtree(folder)


def _clear_leftovers(folder: Path) -> None:
    clear_leftovers(folder, {save._staging.name for save in _in_background if save._staging})


def _warn_of_writing_in_place(problem: str, remedy: str) -> None:
    warn(
        f"{problem}, so it is written in place, and a kill during the save would damage it. "
        f"{remedy}, or accept it with MEGATRON_CKPT_FIX_DISABLE=save-overwrites-in-place",
        kinds.STORAGE,
    )
