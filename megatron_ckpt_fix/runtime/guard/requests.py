"""The keys that a load asks for, and those of them that it does not get."""

from typing import Any, NamedTuple

import torch

from ..trees import OF_MEGATRON, KeyPath, leaves

_ABSENT = object()
_IDLE = "rerun_state_machine"  # Megatron asks for its state even if there was none to save.
_passed_over: set[str] = set()  # By the load under way.


class Delivery(NamedTuple):
    got: set[int]  # The ids of the tensors and objects that were asked for.
    lacking: dict[str, int]  # Likewise, by key.


class Requests:
    """Made before the load, which changes the template."""

    def __init__(self, template: Any) -> None:
        _passed_over.clear()
        self._by_path = {
            path: (leaf.key, id(leaf.data))
            for path, leaf in leaves(template, OF_MEGATRON)
            if hasattr(leaf, "replica_id") and _matters(leaf)
        }

    def delivery(self, loaded: Any) -> Delivery:
        # An object's key has a suffix for its shard, and a factory may add one for each part.
        passed_over = {key.partition("/")[0] for key in _passed_over}
        passed_over |= {key.rpartition(".")[0] for key in passed_over}
        delivery = Delivery(set(), {})
        for path, (key, tensor) in self._by_path.items():
            if key in passed_over or value_at(loaded, path) is _ABSENT:
                delivery.lacking[key] = tensor
            else:
                delivery.got.add(tensor)
        return delivery


def note_passed_over(planner: Any) -> None:
    """A partial load returns such a tensor untouched, as if it had been loaded."""
    if getattr(planner, "allow_partial_load", False):
        _passed_over.update(planner.state_dict.keys() - planner.metadata.state_dict_metadata.keys())


def value_at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        if not isinstance(tree, OF_MEGATRON):
            return _ABSENT
        if key not in (range(len(tree)) if isinstance(tree, list) else tree):
            return _ABSENT
        tree = tree[key]
    return tree


def _matters(entry: Any) -> bool:
    """Without FP8, Transformer Engine's extra state holds nothing that could be lost."""
    is_empty = entry.data is None or (torch.is_tensor(entry.data) and not entry.data.numel())
    return _IDLE not in entry.key and not (is_empty and "_extra_state" in entry.key)
