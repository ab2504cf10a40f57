"""A run's folder with its trackers: which checkpoint the next launch is meant to resume from."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import CheckpointFixError, Damaged, is_proven_damage
from ..paths import LATEST_TRAIN_STATE, NON_PERSISTENT, TRACKER, TRAIN_STATE, is_plain_name
from . import ancestry
from .family import Family
from .presence import is_only_begun
from .saves import FindRecord, Save, folder_of, save_at, saves_in
from .tracker import parse_tracker

# Gives the iteration in a `latest_train_state.pt`, or "release". Raises `Damaged`.
ReadStep = Callable[[Path], int | str]
# The trackers that a loop reads, with the one that it prefers first.
BOTH_TRACKERS, TEXT_TRACKER = (LATEST_TRAIN_STATE, TRACKER), (TRACKER,)


class Tip(NamedTuple):
    save: Save
    problem: str = ""  # Why the trackers, as they are, do not lead to it.


class RunFolder(Family):
    """`homes` are the folders with trackers: the root, and those of non-persistent checkpoints."""

    def __init__(
        self,
        root: Path,
        read_step: ReadStep,
        non_persistent: Sequence[Path] | None = None,
        read_by_loop: Sequence[str] = BOTH_TRACKERS,
        find_record: FindRecord = ancestry.read,
    ) -> None:
        others = [root / NON_PERSISTENT] if non_persistent is None else non_persistent
        self.root, self.homes = root, list(dict.fromkeys([root, *others]))
        self._read_by_loop, self._find_record = read_by_loop, find_record
        super().__init__(
            (save for home in self.homes for save in saves_in(home, find_record)),
            filter(None, map(_head_of, self.homes)),
        )
        self.named: dict[Path, Path] = {}  # By tracker, the checkpoint that it names.
        self.garbled: dict[Path, str] = {}  # By tracker, what is wrong with it.
        for file in (home / name for home in self.homes for name in BOTH_TRACKERS):
            self._read_tracker(file, read_step)

    def tracked_in(self, home: Path) -> Save | None:
        """If the loop's own tracker there is of no use, the other one stands in."""
        files = (home / name for name in (*self._read_by_loop, *BOTH_TRACKERS))
        folder = next((self.named[file] for file in files if file in self.named), None)
        return self.save_at(folder) if folder else None

    def save_at(self, folder: Path) -> Save:
        found = (save for save in self.saves if save.folder == folder)
        return next(found, None) or save_at(folder, self._find_record)

    def tip(self) -> Tip | None:
        """None if there is neither a tracker that can be read, nor a save."""
        problems = list(self.garbled.values())
        tracked = [save for home in reversed(self.homes) if (save := self.tracked_in(home))]
        # As in the loops, a non-persistent checkpoint wins if it is at least as far.
        save = max(tracked, key=lambda save: save.iteration or 0, default=None)
        if not save:
            save = self._last_written()
        elif later := self._overtaking(save) or self._overtaking_before_a_kill(save):
            if self.tracked_in(later.folder.parent):
                problems.append(f"{save.folder} is on a branch that the run has left")
            save = later
        if not save:
            return None
        problems += [f"{file} is missing" for file in self._missing_trackers(save)[:1]]
        return Tip(save, "; ".join(problems))

    def _missing_trackers(self, save: Save) -> list[Path]:
        """Those without which a loop would not find it."""
        home, needed = save.folder.parent, [TRACKER]
        if home == self.root and any((home / name).exists() for name in self._read_by_loop):
            return []
        # Of a non-persistent one, Megatron-LM reads only the text and Bridge only the other.
        needed += [LATEST_TRAIN_STATE] if os.path.exists(save.folder / TRAIN_STATE) else []
        return [home / name for name in needed if not (home / name).exists()]

    def _overtaking(self, chosen: Save) -> Save | None:
        """A later save in another home, which the loop's choice by number would pass over."""
        last, home = self.last_recorded, chosen.folder.parent
        if not (last and last.record) or last.folder.parent == home:
            return None
        own = [save for save in (*self.heads, *self.saves) if save.folder.parent == home]
        newest = max(own, key=lambda save: save.written, default=chosen)
        if newest.folder != chosen.folder or newest.written >= last.written:
            return None  # Somebody has set this tracker back, or stock has saved since.
        theirs = self.tracked_in(last.folder.parent)
        if theirs and (theirs.folder != last.folder or chosen in self.line_of(theirs)):
            return None  # That save never got its tracker, or is of the very same step.
        return self.save_at(last.folder)

    def _overtaking_before_a_kill(self, chosen: Save) -> Save | None:
        """The same, if the next save was cut off, and so is the last one but has no tracker."""
        home = chosen.folder.parent
        others = (self.tracked_in(other) for other in self.homes if other != home)
        theirs = max(filter(None, others), key=lambda save: save.written, default=None)
        if not (theirs and theirs.record) or chosen in self.line_of(theirs):
            return None
        # A rollback, a save or an editor would have written this tracker since.
        trackers = (file for file in self.named if file.parent == home)
        if max(chosen.written, *(file.stat().st_mtime for file in trackers)) >= theirs.written:
            return None
        return theirs

    def _last_written(self) -> Save | None:
        if not self.saves:
            return None
        last = self.last_recorded
        line = self.line_of(last) if last else []
        since = last.written if last else -1.0
        later = [s for s in self.saves if not s.record and s.written > since and s not in line]
        later = [save for save in later if not is_only_begun(save)]
        if not later:
            return self.save_at(last.folder) if last else None
        newest = max(later, key=lambda save: save.written)
        if newest.iteration != later[0].iteration:
            raise CheckpointFixError(
                f"no tracker in {self.root} can be read, and the ancestry is unknown: "
                f"{later[0].folder.name} has the highest number, but {newest.folder.name} was "
                f"written last. Choose one with `megatron-ckpt-fix rollback {self.root} --to N`"
            )
        return newest

    def _read_tracker(self, file: Path, read_step: ReadStep) -> None:
        if not file.exists():
            if file.is_symlink():
                target = os.readlink(file)
                raise CheckpointFixError(f"{file} is a link to {target}, which is not there")
            return
        try:
            step = parse_tracker(file) if file.name == TRACKER else read_step(file)
        except Damaged as error:
            if not is_proven_damage(error):
                raise
            self.garbled[file] = f"{file} is {'garbled' if file.stat().st_size else 'empty'}"
        else:
            is_release = step == "release"
            self.named[file] = (
                file.with_name("release") if is_release else folder_of(file.parent, int(step))
            )


def _head_of(home: Path) -> Save | None:
    record = ancestry.read_head(home)
    if not (record and is_plain_name(record.name)):
        return None
    return save_at(home / record.name, lambda _: record)
