"""What the requeue campaign expects of a run's folder. It shares no code with the package.

It learns the family tree from what the launches were seen to do, and reads no record of ours.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

TEXT, STATE = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
SCRATCH, STOP = "a start from scratch", "a stop"


@dataclass(eq=False, repr=False)
class Save:
    folder: Path
    parent: "Save | str"
    detours: tuple  # Each step at which its line took another learning rate, and that rate.
    is_whole: bool | None = None  # None if a kill has cut off its last files, or its removal.

    @property
    def iteration(self):
        return int(self.folder.name[5:])

    def __repr__(self):
        return f"{self.folder.parent.name}/{self.folder.name}{list(self.detours) or ''}"


class Model:
    def __init__(self, root):
        self.root, self.homes = root, (root, root / "non_persistent")
        self.saves = {}  # By folder, those that are there.
        # Where the run is. A kill in a save or a rollback leaves two right answers.
        self.tips = [SCRATCH]
        self._before_edit = []  # What is right again if a tracker that was edited by hand is lost.
        self._has_lost_tracker = False

    def line_of(self, save):
        """It and its ancestors, as far as they are still there."""
        while save != SCRATCH:
            if self.saves.get(save.folder) is save:
                yield save
            save = save.parent

    def whole(self):
        return [save for save in self.saves.values() if save.is_whole]

    def outcomes(self):
        """All that the next launch may do. Mostly that is one thing."""
        if self.is_sound():
            return [self.saves[folder] for folder in self.tracked()]
        found = []
        for tip in self.tips:
            line = [save for save in self.line_of(tip) if save.is_whole is not False]
            sure = next((at for at, save in enumerate(line) if save.is_whole), None)
            end = SCRATCH if tip == SCRATCH else STOP
            found += [*line, end] if sure is None else line[: sure + 1]
        if not self.trackers() and self._looks_like_no_run():
            found.append(SCRATCH)
        return list(dict.fromkeys(found))

    def is_sound(self):
        """Whether the trackers plainly lead to a whole tip, so that nothing may be recovered."""
        folder, *others = self.tracked()
        save = self.saves.get(folder)
        return (
            not (others or self._has_lost_tracker or self.has_garbled_tracker())
            and save in self.tips
            and bool(save.is_whole)
            and all(tip != SCRATCH and tip.folder.parent == folder.parent for tip in self.tips)
        )

    def trackers(self):
        files = (home / name for home in self.homes for name in (TEXT, STATE))
        return [file for file in files if file.exists()]

    def has_garbled_tracker(self):
        return None in map(_read, self.trackers())

    def tracked(self):
        """The folders that stock would load, by either kind of tracker. None stands for none."""
        found = set()
        for names in ((TEXT, STATE), (STATE, TEXT)):
            steps = {}
            for home in reversed(self.homes):  # A non-persistent checkpoint wins a tie.
                if files := [home / name for name in names if (home / name).exists()]:
                    steps[home] = _read(files[0])
            home = None if None in steps.values() else max(steps, key=steps.get, default=None)
            found.add(home and home / f"iter_{steps[home]:07}")
        return found

    def commit(self, save):
        self.saves[save.folder] = save
        self.tips.append(save)

    def settle(self, save):
        """A save, a recovery or a rollback has run to its end."""
        save.is_whole = True
        self.tips, self._before_edit, self._has_lost_tracker = [save], [], False

    def edit_tracker(self, save):
        self._before_edit += [*self.tips, *self.saves.values()]
        self.tips = [save]

    def lose_tracker(self):
        self.tips += self._before_edit
        self._has_lost_tracker = True

    def forget_the_gone(self):
        gone = [save for save in self.saves.values() if not save.folder.exists()]
        return [self.saves.pop(save.folder) for save in gone]

    def _looks_like_no_run(self):
        """Nothing is left, or only a first save that may as well have been cut off."""
        return all(
            save.parent == SCRATCH and not (save.is_whole or (save.folder / STATE[7:]).exists())
            for save in self.saves.values()
        )


def _read(tracker):
    content = tracker.read_bytes()
    if tracker.name == TEXT:
        return int(content) if content.strip().isdigit() else None
    return int(torch.load(tracker, weights_only=True)["step"]) if content[:2] == b"PK" else None
