"""Notices that a checkpoint is saved over while it is read.

Each rank notes the files before a collective, and looks again after it has read them. If none
sees a change, all have read what the folder held during that collective. So the ranks compare
nothing with each other, and may well read copies on their own disks.

NFS answers a `stat` from its cache, which only an `open` renews. Opening the folder does that for
the files that are replaced by a rename. Those that stock writes in place are opened themselves.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import CheckpointFixError
from ..paths import CONFIG, INDEX, SIDECAR, AnyPath, is_plain_name

# Stock writes metadata.json in place, but only once it has replaced the index.
_REPLACED = CONFIG, INDEX, SIDECAR


class Changed(CheckpointFixError):
    """What was read may be of two saves."""


class Watch:
    def __init__(self, given: AnyPath) -> None:
        self._given = Path(given).absolute()
        self.path = Path(os.path.realpath(given))
        self._noted: dict[Path, tuple[int, int] | None] = {}
        self.is_sealed = False  # Whether a sidecar shows what is written in place.
        _renew(self.path)

    def note(self, names: Iterable[str]) -> None:
        """An empty name is the path itself."""
        for path in (self.path / name for name in names if not name or is_plain_name(name)):
            if path not in self._noted:
                self._noted[path] = _stamp(path, self._must_open(path))

    def note_shards(self, rank: int, ranks: int) -> None:
        """This rank's share of them, found without listing the folder."""
        for writer in itertools.count(rank, ranks):
            for number in itertools.count():
                path = self.path / f"__{writer}_{number}.distcp"
                if not self._noted.setdefault(path, _stamp(path, self._must_open(path))):
                    break
            if number == 0:
                return

    def has_changed(self, opening_all: bool = False) -> bool:
        _renew(self.path)
        return Path(os.path.realpath(self._given)) != self.path or any(
            _stamp(path, opening_all or self._must_open(path)) != noted
            for path, noted in self._noted.items()
        )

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
            if not isinstance(error, Changed) and self.has_changed(opening_all=True):
                raise self.changed_error() from error
            raise

    def _must_open(self, path: Path) -> bool:
        return not (self.is_sealed or path.name in _REPLACED)


def _stamp(path: Path, opening: bool) -> tuple[int, int] | None:
    """Not the inode or ctime, which a FUSE mount, a chmod or a hard link may change."""
    if opening:
        _renew(path)
    try:
        found = os.stat(path)
    except OSError:  # Whoever needs the file will say so.
        return None
    return found.st_size, found.st_mtime_ns


def _renew(path: Path) -> None:
    with contextlib.suppress(OSError):  # One that cannot be opened has not changed for that.
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
