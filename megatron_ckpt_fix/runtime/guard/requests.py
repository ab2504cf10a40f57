"""The keys that a load asks for, and those of them that it does not get."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .placement import sharded_entries

_IDLE = "rerun_state_machine"  # Megatron asks for its state even if there was none to save.
_missing: set[str] = set()  # Of the load under way.


class Delivery(NamedTuple):
    got: set[str]
    lacking: list[str]


class Requests:
    """Made before the load, which changes the template."""

    def __init__(self, template: Any) -> None:
        _missing.clear()
        entries = list(sharded_entries(template))
        self._asked = {entry.key for entry in entries}
        self._dispensable = {entry.key for entry in entries if _holds_nothing(entry)}

    def delivery(self) -> Delivery:
        return Delivery(self._asked - _missing, sorted(_missing - self._dispensable))


def note_missing_keys(keys: Iterable[str]) -> None:
    _missing.update(keys)


def note_partial_load(planner: Any) -> None:
    """It returns a missing tensor untouched, as if it had been loaded."""
    if getattr(planner, "allow_partial_load", False):
        keys = planner.state_dict.keys() - planner.metadata.state_dict_metadata.keys()
        _missing.update(key.partition("/shard_")[0] for key in keys)


def _holds_nothing(entry: Any) -> bool:
    """Without FP8, Transformer Engine's extra state is empty."""
    is_empty = entry.data is None or (torch.is_tensor(entry.data) and not entry.data.numel())
    return _IDLE in entry.key or (is_empty and "_extra_state" in entry.key)
