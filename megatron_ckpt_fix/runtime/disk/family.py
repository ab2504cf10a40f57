"""Which of a run's saves descend from which."""

import os
from collections.abc import Iterable
from pathlib import Path

from . import ancestry
from .ancestry import Record
from .saves import Save

_NO_LIMIT = 10**18


class Family:
    """`heads` are the folders' copies of their last records, whose saves may be gone."""

    def __init__(self, saves: Iterable[Save], heads: Iterable[Save] = ()) -> None:
        self.saves, self.heads = list(saves), list(heads)
        is_numbered = all(save.iteration is not None for save in self.saves)
        self.saves.sort(  # The newest first.
            key=lambda save: (save.iteration if is_numbered else 0, save.written), reverse=True
        )

    @property
    def last_recorded(self) -> Save | None:
        """Where the run last was, by a save or a rollback."""
        recorded = [save for save in (*self.heads, *self.saves) if save.record]
        return max(recorded, key=lambda save: save.written, default=None)

    def record_of(self, save: Save) -> Record:
        """Its own, or the head's copy, or else one that says how little is known."""
        if save.record:
            return save.record
        copy = next((head.record for head in self.heads if head.folder == save.folder), None)
        if copy and not ancestry.is_overwritten(save.folder):
            return copy
        # Stock will have gone on from the run's last line, if from any of ours.
        last = self.last_recorded
        below = [
            each.record
            for each in self.saves
            if each.record and last and last.record and last.record.descends_from(each.record)
            if not _is_above(each, save)
        ]
        limit = _NO_LIMIT if save.iteration is None else save.iteration
        return Record(below[0].line if below else {}, name=save.folder.name, unknown_to=limit)

    def line_of(self, tip: Save) -> list[Save]:
        """It and its ancestors, as far as they are still there. The newest is first."""
        record = self.record_of(tip)
        recorded = [(s.folder, s.record) for s in self.saves if s.record]
        line = [(tip.folder, record), *(pair for pair in recorded if record.descends_from(pair[1]))]
        # For one whose own record is damaged.
        parents = {Path(os.path.normpath(folder / each.parent)) for folder, each in line}

        def is_ancestor(save: Save) -> bool:
            if save.record:
                return record.descends_from(save.record)
            is_parent = save.folder in parents and not ancestry.is_overwritten(save.folder)
            return is_parent or (save.iteration or 0) <= record.unknown_to

        own = [save for save in self.saves if save.folder == tip.folder]
        others = (save for save in self.saves if save not in own and not _is_above(save, tip))
        return [*own, *filter(is_ancestor, others)]

    def is_known(self, ancestor: Save, tip: Save) -> bool:
        """Whether records show that it is one. Otherwise it was chosen by its number."""
        return bool(ancestor.record) and (ancestor.iteration or 0) > self.record_of(tip).unknown_to


def _is_above(save: Save, tip: Save) -> bool:
    return tip.iteration is not None and (save.iteration or 0) > tip.iteration
