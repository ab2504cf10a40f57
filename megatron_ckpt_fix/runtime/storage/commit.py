"""Makes a save that has been written the folder's checkpoint. Each rank sees to its own files."""

import itertools
import os
import weakref
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from ..collectives import all_reduce_flags, rank
from ..disk import first_save, journal
from ..disk.durable import sync
from ..disk.journal import Journal
from ..errors import Damaged
from ..joint_save import JointSave
from ..parcels import Delivery, Parcel
from ..paths import CONFIG, SHARD
from .leftovers import clear_leftovers, remove_files
from .overtaking import Overtaker
from .provenance import copy_to_head
from .shard_owners import own_shards
from .staging import Chooser
from .write_errors import as_write_failure, write_on_rank_0_and_broadcast
from .written_index import check_complete

_numbers = itertools.count()
_in_background: "weakref.WeakSet[Commit]" = weakref.WeakSet()


class _Report(NamedTuple):
    """What a rank tells rank 0."""

    sizes: dict[str, int]  # Of its files, which it has synced.
    sees_staging: bool
    is_complete: bool  # Whether it has seen that its shards end where the writer says.


def staging_in_use() -> set[str]:
    return {each.staging.name for each in _under_way()}


def _under_way() -> list["Commit"]:
    return [each for each in _in_background if each._joint.is_open]


class Commit:
    def __init__(self, joint: JointSave, staging: Path, chooser: Chooser, has_index: bool) -> None:
        self.staging, self._folder = staging, staging.parent
        self._joint, self._chooser, self._has_index = joint, chooser, has_index
        self._is_first = Path(joint.folder) != staging
        self._written = self._folder if self._is_first else staging
        self._number, self._is_superseded = next(_numbers), False
        self._overtaker: Overtaker | None = None
        self._journal = Journal(staging.name, [])
        self._reported: dict[str, int] = {}  # On rank 0: the size of each file that a rank has.

    def wait_in_background(self) -> None:
        _in_background.add(self)

    def finish(self) -> None:
        """Every rank must call it."""
        ending, sizes = self._joint.ending, {}
        self._joint.close()
        with ending.holding_errors(), as_write_failure(self._chooser.explain):
            own = [*own_shards(self._written, self._joint.separation_hint), *self._joint.written]
            self._make_ready(self._written, own)
            sizes = {name: os.stat(self._written / name).st_size for name in own}
            is_ours = self._is_first and rank() == 0 and not self._is_superseded
            if is_ours and not (self.staging / CONFIG).exists():
                # A framework's own `save_config` has written it in place.
                os.replace(self._folder / CONFIG, self.staging / CONFIG)
        shards = {name: size for name, size in sizes.items() if size and SHARD.search(name)}
        report = _Report(sizes, os.path.isdir(self.staging), shards == self._joint.ends)
        ending.send([Parcel.of(tuple(report))], self._decide)
        if ending.finish(afterwards=self._clear_up):
            is_left = False
            for name in sizes:
                try:
                    os.replace(self.staging / name, self._folder / name)
                except OSError:  # Rank 0 tries it again, and reports it.
                    is_left = True
            moved = () if any(all_reduce_flags(is_left)) else self._reported
            write_on_rank_0_and_broadcast(lambda: self._complete(moved), self._chooser.explain)

    def _decide(self, deliveries: list[Delivery]) -> bool:
        """On rank 0. Returns whether the ranks are to move their files now."""
        reports = [_Report(*each) for each in deliveries[0].distinct_values()]
        self._reported = {name: size for each in reports for name, size in each.sizes.items()}
        if not all(each.sees_staging for each in reports):
            self._chooser.tell_of_own_disks()
        with as_write_failure(self._chooser.explain):
            if self._is_superseded:
                if self._overtaker:
                    self._overtaker.require_untouched()
                return False
            if self._has_index and not all(each.is_complete for each in reports):
                self._require_complete()
            self._write_journal()
            if self._is_first:
                self._complete(moved=set(self._journal.files) - set(os.listdir(self.staging)))
                return False
        return self._supersede_older_saves()

    def _supersede_older_saves(self) -> bool:
        """Returns False if the writers of one would write into our files, once those are moved."""
        rivals = (each for each in _under_way() if each._folder == self._folder)
        older = [each for each in rivals if each._number < self._number]
        for each in older:
            each._is_superseded = True
        first = next((each for each in older if each._is_first), None)
        if first:
            overtaker = first._overtaker = Overtaker(
                self._chooser.folder, self._folder, self._journal
            )
            first._joint.when_over = weakref.finalize(first, overtaker.move_into_place)
        return not first

    def _write_journal(self) -> None:
        staged = set(os.listdir(self.staging))
        beside = os.listdir(self._folder) if self._is_first else []
        in_place = set(filter(first_save.is_written_in_place, beside))
        for folder, names in ((self.staging, staged), (self._folder, in_place)):
            self._make_ready(folder, sorted(names - self._reported.keys()))
        self._journal = Journal(self.staging.name, sorted({*staged, *in_place, *self._reported}))
        journal.commit(self._folder, self._journal)

    def _complete(self, moved: Container[str]) -> None:
        journal.move(self._folder, self._journal, moved)
        sync(self._folder.parent)
        copy_to_head(self._chooser.folder)

    def _make_ready(self, folder: Path, names: list[str]) -> None:
        for name in names:
            sync(folder / name)  # Megatron's writers sync before they flush their buffers.
        if not self._is_first:
            self._chooser.old_files.pass_on_permissions(folder, names)

    def _require_complete(self) -> None:
        listed, self._joint.listed = self._joint.listed, None
        try:
            check_complete(listed, self._written, self._reported)
        except Damaged as error:
            raise OSError(
                f"a writer failed, so {self._folder} is left as it was. The log above may have "
                f"the cause, such as a full disk. The failure showed here: {error}"
            ) from None

    def _clear_up(self) -> None:
        """On rank 0, however the save has ended."""
        self._joint.when_over()
        if self._is_first and not os.path.lexists(self._folder / CONFIG):
            remove_files(self._folder, self._joint.written_by_all)
        clear_leftovers(self._folder, staging_in_use())  # Ours too, unless the journal needs it.
