"""Finds the parts of two checkpoints whose meaning depends on layouts that differ."""

import re
from collections import defaultdict

from ..reader import keys
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts

_SHARD = re.compile(r"(.*)/shard_[\d.]*_([\d.]*)")


def incomparable(first: Checkpoint, second: Checkpoint, facts: list[Facts]) -> dict[str, list[str]]:
    """Patterns of keys, by the reason."""
    found: dict[str, list[str]] = {}
    formats = [each.format or "undistributed" for each in facts]
    states = [_state_shapes(checkpoint) for checkpoint in (first, second)]
    is_chained = any(key.startswith("chained_") for shapes in states for key in shapes)
    optimizer = ["optimizer", "chained_*.optimizer"] if is_chained else ["optimizer"]
    advice = "Only fully_reshardable state means the same on every layout."
    if all(states) and formats[0] != formats[1]:
        reason = f"The optimizer's state is {formats[0]} in A and {formats[1]} in B. {advice}"
        found[reason] = [*optimizer, "common.optimizer"]
    elif all(states) and states[0] != states[1] and _follows_layout(formats[0]):
        reason = f"The optimizer's state is {formats[0]}, and is laid out differently in A and B."
        found[f"{reason} {advice}"] = optimizer
    one, other = _grids(first), _grids(second)
    for name in sorted(one.keys() & other.keys()):
        if one[name] != other[name] and "_extra_state" not in name:
            a, b = (" and ".join(sorted(each[name])).replace(".", "x") for each in (one, other))
            found[f"{name} is kept for {a} ranks in A and for {b} in B."] = [name]
    return found


def _follows_layout(format: str) -> bool:
    return format not in ("fully_reshardable", "undistributed")


def _state_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    shapes = {keys.neutral(key): tensor.shape for key, tensor in checkpoint.tensors.items()}
    shapes |= dict.fromkeys(checkpoint.objects, ())
    return {key: shape for key, shape in shapes.items() if keys.is_optimizer(key)}


def _grids(checkpoint: Checkpoint) -> dict[str, set[str]]:
    grids = defaultdict(set)
    for found in filter(None, map(_SHARD.fullmatch, checkpoint.objects)):
        grids[found[1]].add(found[2])
    return grids
