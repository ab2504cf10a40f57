"""The record of a local checkpoint, whose ranks share no folder in which to keep it.

It is an attribute of rank 0's `MCoreTensorAwareStateDict`. So it is written and replicated with
that rank's file, and stock never reads it. In the common state, every rank would need a copy.
"""

from typing import Any, TypeVar

from .. import kinds, log
from . import record_file
from .hooks import GuardedLoad
from .record_file import Record

_Stored = TypeVar("_Stored")
_ATTRIBUTE = "ckpt_guard"
_NAME = "the local checkpoint"


def with_record(stored: _Stored, record: Record | None) -> _Stored:
    """As text, which names no class of ours for stock to import."""
    if record:
        setattr(stored, _ATTRIBUTE, record_file.encode(record))
        if errors := record["errors"]:
            message = f"a resume from this save cannot be verified: {errors[0]}"
            log.log_warning(message, kinds.STORAGE)
    return stored


def record_in(stored: object) -> Record | None:
    text = getattr(stored, _ATTRIBUTE, None)
    return record_file.decode(text, f"the guard's record in {_NAME}") if text else None


class GuardedLocalLoad:
    """Made from the template, and finished with what was loaded."""

    def __init__(self, stored: object, template: Any, validating: bool) -> None:
        self._stored, self._load = stored, GuardedLoad(template, _NAME, validating)

    def finish(self, loaded: Any) -> None:
        self._load.finish(loaded, read=lambda: record_in(self._stored))
