"""Notices that a checkpoint is saved over while it is read.

Each rank notes the files before a collective, and looks again after it has read them. If none
sees a change, all have read what the folder held during that collective. So the ranks compare
nothing with each other, and may well read copies on their own disks.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import CheckpointFixError
from ..paths import AnyPath, is_plain_name


class Changed(CheckpointFixError):
    """What was read may be of two saves."""


class Watch:
    def __init__(self, given: AnyPath) -> None:
        self._given = Path(given).absolute()
        self.path = Path(os.path.realpath(given))
        self._noted: dict[Path, tuple[int, int] | None] = {}

    def note(self, names: Iterable[str]) -> None:
        """An empty name is the path itself."""
        for path in (self.path / name for name in names if not name or is_plain_name(name)):
            if path not in self._noted:
                self._noted[path] = _stamp(path)

    def note_shards(self, rank: int, ranks: int) -> None:
        """This rank's share of them, found without listing the folder."""
        for writer in itertools.count(rank, ranks):
            for number in itertools.count():
                path = self.path / f"__{writer}_{number}.distcp"
                if not self._noted.setdefault(path, _stamp(path)):
                    break
            if number == 0:
                return

    def has_changed(self) -> bool:
        is_relinked = Path(os.path.realpath(self._given)) != self.path
        return is_relinked or any(_stamp(path) != noted for path, noted in self._noted.items())

    def changed_error(self) -> Changed:
        return Changed(
            f"{self._given} changed while it was being loaded, so what was read may be of two "
            "saves. Load it again once nothing writes to it"
        )

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """A folder that is being saved over looks damaged in any number of ways."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, Changed) and self.has_changed():
                raise self.changed_error() from error
            raise


def _stamp(path: Path) -> tuple[int, int] | None:
    """Not the inode or ctime, which a FUSE mount, a chmod or a hard link may change."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # NFS would cache a plain stat.
    except OSError:  # Whoever needs the file will say so.
        return None
    try:
        found = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return found.st_size, found.st_mtime_ns
