"""Settles where a save writes: into a staging folder, or in place. Every rank takes part."""

import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from .. import kinds
from ..collectives import all_reduce_flags, broadcast_from_rank_0, rank
from ..disk import first_save
from ..errors import CheckpointFixError
from ..joint_save import JointSave
from ..log import warn
from ..paths import COMMON, CONFIG, FIRST_STAGING, MANIFEST, STAGING
from .leftovers import clear_leftovers
from .old_files import OldFiles
from .shard_owners import own_shards
from .write_errors import Explain, write_and_all_gather_errors, write_on_rank_0_and_broadcast

_SHARED = COMMON, CONFIG, MANIFEST
_NAME_BYTES = 6
# What rank 0 has found. It travels in one number with the staging folder's name.
_USED, _UNUSED, _FAILED = range(3)


class Destination(NamedTuple):
    staging: Path | None  # None if the old files are written into, as on stock.
    is_first: bool = False  # Then the shards are written in place, and only small files staged.


class Chooser(NamedTuple):
    folder: Path
    or_in_place: bool
    explain: Explain

    def all_reduce_destination(
        self, joint: JointSave, in_use: Collection[str]
    ) -> tuple[Destination, Callable[[], None]]:
        """Also gives what answers the other fixes' questions, which share the first collective."""
        news, error = 0, None
        try:
            news = self._make_staging(joint.shares_ending, in_use) if rank() == 0 else 0
        except Exception as failure:
            news, error = _FAILED, failure
        news, answer = joint.all_reduce_questions(news)
        if news == _FAILED:
            write_on_rank_0_and_broadcast(lambda: _raise(error), self.explain)
        with contextlib.suppress(OSError):  # Only to end NFS's memory of the folder's absence.
            os.makedirs(self.folder)
        staging = self.folder.resolve() / _name(news)
        if news % 3 == _UNUSED:
            return Destination(staging, is_first=True), answer
        return self._all_reduce_old_files(staging, joint.separation_hint), answer

    def tell_of_own_disks(self) -> None:
        problem = f"not every rank sees the same folder {self.folder}"
        if not self.or_in_place:
            raise CheckpointFixError(f"{problem}. Save to a shared file system")
        _warn_of_writing_in_place(problem, "Save to a shared file system")

    @property
    def old_files(self) -> OldFiles:
        return OldFiles(self.folder, like_megatron=self.or_in_place)

    def _make_staging(self, may_be_first: bool, in_use: Collection[str]) -> int:
        self.folder.mkdir(parents=True, exist_ok=True)  # A release that refuses this has done so.
        # The writers of a killed job may still be at work, so they get nothing to write into.
        is_unused = may_be_first and first_save.is_unused(os.listdir(self.folder))
        if not is_unused:
            clear_leftovers(self.folder, in_use)
            self.old_files.require_writable([CONFIG])  # The others' turn comes at the commit.
        news = 3 * int.from_bytes(os.urandom(_NAME_BYTES), "big")
        news += _UNUSED if is_unused else _USED
        try:
            (self.folder / _name(news)).mkdir(self.old_files.mode_to_hide(_SHARED))
        except OSError:  # Files that have to be written into need no folder that can be changed.
            if is_unused or self.old_files.can_be_replaced([*_SHARED, *own_shards(self.folder)]):
                raise
        return news

    def _all_reduce_old_files(self, staging: Path, separation_hint: str) -> Destination:
        """Each rank looks at those that it is about to replace."""
        old = self.old_files
        names = [*own_shards(self.folder, separation_hint), *(_SHARED if rank() == 0 else ())]
        is_seen, can_replace, error = os.path.isdir(staging), True, None
        try:
            can_replace = old.can_be_replaced(names)
            if is_seen:
                old.hide(staging, names)
        except OSError as failure:
            error = failure
        flags = all_reduce_flags(not is_seen, not can_replace, error is not None)
        if not any(flags):
            return Destination(staging)
        _, irreplaceable, failed = flags
        broadcast_from_rank_0(lambda: staging.rmdir() if is_seen else None)
        if failed:
            write_and_all_gather_errors(lambda: _raise(error), self.explain)
        if irreplaceable:
            write_and_all_gather_errors(lambda: old.require_writable(names), self.explain)
            _warn_of_writing_in_place(
                f"{self.folder} holds links, or files of another user or group",
                "Remove them, or save to a new folder",
            )
        else:
            self.tell_of_own_disks()
        return Destination(None)


def _name(news: int) -> str:
    number, found = divmod(news, 3)
    return f"{FIRST_STAGING if found == _UNUSED else STAGING}{number:0{2 * _NAME_BYTES}x}"


def _raise(error: Exception | None) -> None:
    if error:
        raise error


def _warn_of_writing_in_place(problem: str, remedy: str) -> None:
    warn(
        f"{problem}, so it is written in place, and a kill during the save would damage it. "
        f"{remedy}, or accept it with MEGATRON_CKPT_FIX_DISABLE=save-overwrites-in-place",
        kinds.STORAGE,
    )
