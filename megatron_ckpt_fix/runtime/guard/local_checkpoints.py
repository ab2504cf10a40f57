"""The record of a local checkpoint, whose ranks share no folder in which to keep it.

Each rank's snapshot is an attribute of its `MCoreTensorAwareStateDict`. So it is written and
replicated with that rank's file, and stock never reads it. Such saves are frequent, so the
snapshots are gathered and merged only at a load.
"""

from typing import Any, TypeVar

from .. import kinds, log
from ..collectives import gather_to_rank_0
from ..disk.guard_record import Record
from ..errors import Damaged, require_version
from .hooks import GuardedLoad
from .merging import PlainSnapshot, merge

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


def merged(attributes: list[Any]) -> Record | None:
    """Takes each rank's, which is None in a file that stock has saved."""
    if not all(attributes):
        return None
    for each in attributes:
        require_version(each["version"], _VERSION, f"the guard's record in {_NAME}", Damaged)
    return merge([each["snapshot"] for each in attributes])


class GuardedLocalLoad:
    """Made from the template, and finished with what was loaded."""

    def __init__(self, stored: object, template: Any, validating: bool) -> None:
        self._own = getattr(stored, _ATTRIBUTE, None)
        self._load = GuardedLoad(template, _NAME, validating)

    def finish(self, loaded: Any) -> None:
        attributes = gather_to_rank_0(self._own) if self._load.is_on_all_ranks else [None]
        self._load.finish(loaded, read=lambda: merged(attributes))
