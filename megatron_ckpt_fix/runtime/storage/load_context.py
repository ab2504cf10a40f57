"""A `torch_dist` folder while it is loaded: what is read is of one save, or a refusal says why."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .. import collectives
from ..disk import sidecar
from ..disk.overwrites import Watch
from ..errors import CheckpointFixError, Damaged, typed_like, way_to_stock
from ..paths import COMMON, CONFIG, INDEX, SIDECAR, AnyPath
from .indexed_folder import IndexedFolder
from .interrupted_saves import journal_in
from .last_good import naming_alternative
from .safe_pickle.trust import Untrusted, refusal
from .unknown_names import untrusted_in

FIX = "checkpoint-read-unchecked"


class LoadContext:
    def __init__(self, checkpoint: AnyPath) -> None:
        self.given = os.path.abspath(checkpoint)
        self.watch = Watch(checkpoint)
        self.watch.note([CONFIG, SIDECAR, INDEX])
        with self.explained():
            if journal_in(self.watch.path):  # A save is moving its files into place.
                raise self.watch.changed_error()
            self.stored = IndexedFolder(self.watch.path)
        self.watch.is_sealed = bool(self.stored.sidecar)
        self.watch.note([COMMON])

    def begin_load(self) -> None:
        """Reads now what could fail on this rank alone, once the others are in a collective."""
        if not self.stored.sidecar:
            self.watch.note_shards(collectives.rank(), collectives.size())
        with self.explained():
            if (self.stored.folder / INDEX).exists():
                self.stored.hold_index()

    def require_one_save(self) -> None:
        if self.watch.has_changed() and not self._has_same_sidecar():
            raise self.watch.changed_error()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        with explained(self.watch.path), self.watch.blamed():
            yield

    def _has_same_sidecar(self) -> bool:
        """All that was read was checked against it, so the files can only have been touched."""
        with contextlib.suppress(CheckpointFixError, OSError):
            before, now = self.stored.sidecar, sidecar.current(Path(self.given))
            return bool(before and now and before.files == now.files)
        return False


@contextlib.contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Completes each refusal with the ways to go on."""
    with naming_alternative(folder.parent, folder, FIX):
        try:
            yield
        except Damaged:
            raise
        except Untrusted as error:
            raise refusal(folder, error.names | untrusted_in(folder)) from None
        except CheckpointFixError as error:
            completed = CheckpointFixError(f"{error}. {way_to_stock(FIX)}")
            raise typed_like(completed, error) from error.__cause__
        except OSError as error:
            raise typed_like(Damaged(f"{folder} cannot be read ({error})"), error) from error
