"""The record of a local checkpoint, whose ranks share no folder in which to keep it.

Each rank's snapshot is an attribute of its `MCoreTensorAwareStateDict`. So it is written and
replicated with that rank's file, and stock never reads it. Such saves are frequent, so the
snapshots are merged only at a load.
"""

from typing import Any, TypeVar

from .. import kinds, log
from ..collectives import all_reduce_flags
from ..disk.guard_record import Record
from ..errors import Damaged, require_version
from ..parcels import Parcel, reduce_to_rank_0
from .announcing import Reader
from .hooks import GuardedLoad
from .merging import merge
from .packing import PlainSnapshot, pack
from .snapshot import Snapshot

_Stored = TypeVar("_Stored")
_ATTRIBUTE = "ckpt_guard"
_VERSION = 1
_NAME = "the local checkpoint"


def with_snapshot(stored: _Stored, snapshot: PlainSnapshot) -> _Stored:
    """It holds built-in types alone, so stock has no class of ours to import."""
    setattr(stored, _ATTRIBUTE, {"version": _VERSION, "snapshot": snapshot})
    if errors := snapshot["errors"]:
        log.log_warning(f"a resume from this save cannot be verified: {errors[0]}", kinds.STORAGE)
    return stored


def reduce_stored(attribute: Any) -> Reader:
    """Takes this rank's, which is None in a file that stock has saved. Every rank must call it."""
    is_known = bool(attribute) and attribute["version"] == _VERSION
    if any(all_reduce_flags(not attribute)):
        return lambda: None
    parcels = pack(attribute["snapshot"] if is_known else Snapshot([], {}).as_plain())
    deliveries = reduce_to_rank_0([Parcel.of(attribute["version"]), *parcels])

    def read() -> Record:
        for version in deliveries[0].distinct_values():
            require_version(version, _VERSION, f"the guard's record in {_NAME}", Damaged)
        return merge(deliveries[1:]).record

    return read


class GuardedLocalLoad:
    """Made from the template, and finished with what was loaded."""

    def __init__(self, stored: object, template: Any, validating: bool) -> None:
        self._own = getattr(stored, _ATTRIBUTE, None)
        self._load = GuardedLoad(template, _NAME, validating)

    def finish(self, loaded: Any) -> None:
        read = reduce_stored(self._own) if self._load.is_on_all_ranks else lambda: None
        self._load.finish(loaded, read)
