"""Saves in such a way that the old checkpoint stays whole until the new one is."""

import contextlib
import functools
import os
import shutil
import weakref
from pathlib import Path
from typing import Any

from .. import joint_save, report
from ..collectives import rank
from ..joint_save import JointSave
from ..paths import ANCESTRY, is_local
from .commit import Commit, staging_in_use
from .leftovers import discarding_on_error
from .staging import Chooser

_AS_STOCK = (
    "To write in place as stock does, set MEGATRON_CKPT_FIX_DISABLE=save-overwrites-in-place"
)


class StagedSave:
    """Every rank makes one, writes to `folder`, and publishes.

    `or_in_place` is for Megatron's saves, which can fall back on what stock does. Only those are
    reported from here. With `is_joint`, the other fixes leave their last steps to the commit.
    """

    def __init__(
        self,
        checkpoint: Any,
        backend: str,
        has_index: bool = True,
        or_in_place: bool = True,
        is_joint: bool = False,
        begins: bool = True,
    ) -> None:
        self.folder = self._checkpoint = checkpoint
        self._has_index, self._or_in_place = has_index, or_in_place
        self._timer = report.Timer("save", backend)
        self._is_asynchronous = False
        self._commit: Commit | None = None
        self._joint = JointSave(checkpoint, shares_ending=is_joint)
        self._has_to_begin = is_local(checkpoint) and backend == "torch_dist"
        joint_save.withdraw()
        if begins:
            self.begin()

    @classmethod
    def announce(cls, checkpoint: Any, strategy: Any, has_manifest: bool = False) -> "StagedSave":
        """Until `begin`, the other fixes may add to its collective.

        Megatron's manifest covers our files too, so those cannot wait for the commit then.
        """
        save = cls(checkpoint, strategy.backend, is_joint=not has_manifest, begins=False)
        writing = getattr(strategy, "base_strategy", strategy)
        save._joint.separation_hint = getattr(writing, "separation_hint", None) or ""
        if save._has_to_begin:
            save._joint.announce()
        return save

    def begin(self) -> Any:
        """Gives `folder`. A second call does nothing more."""
        if self._has_to_begin:
            self._has_to_begin = False
            # Not a method: in a cycle, a save that is dropped would seem to be under way.
            explain = functools.partial(_explain, self._checkpoint, self._or_in_place)
            chooser = Chooser(Path(self._checkpoint), self._or_in_place, explain)
            found, answer = chooser.all_reduce_destination(self._joint, staging_in_use())
            if found.staging:
                self._open(found.staging, found.is_first, chooser)
            with discarding_on_error(self.folder):
                answer()
        return self.folder

    def publish_after(self, request: Any) -> None:
        self._is_asynchronous = True
        if self._commit:
            self._commit.wait_in_background()
            discarding = discarding_on_error(self.folder)
            request.finalize_fns[:] = map(discarding, list(request.finalize_fns))
        request.finalize_fns.append(self.publish)

    def publish(self) -> None:
        if self._commit:
            self._commit.finish()
        if self._or_in_place:
            self._timer.finish(self._checkpoint, asynchronous=self._is_asynchronous)

    def _open(self, staging: Path, is_first: bool, chooser: Chooser) -> None:
        # By its real path, since a link or the working folder may change before the commit.
        folder = staging.parent if is_first else staging
        self.folder = str(folder) if isinstance(self._checkpoint, str) else folder
        self._joint.open(self.folder, staging)
        self._commit = Commit(self._joint, staging, chooser, self._has_index)
        if rank() == 0 and not is_first:  # For a refusal between the steps that clear up.
            weakref.finalize(self, _remove_if_unused, staging, os.getpid()).atexit = False


def _explain(checkpoint: Any, or_in_place: bool, problem: str) -> str:
    text = f"cannot save to {checkpoint}: {problem}"
    return f"{text}. {_AS_STOCK}" if or_in_place else text


def _remove_if_unused(folder: Path, process: int) -> None:
    if os.getpid() == process:  # Not in a forked child.
        with contextlib.suppress(OSError):
            if set(os.listdir(folder)) <= {ANCESTRY}:
                shutil.rmtree(folder)
