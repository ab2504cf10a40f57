"""Finds the state of Megatron's optimizers in a state dict.

A chain of several optimizers is a dict by their positions. A chain of one is that one's state.
"""

from collections.abc import Iterator
from typing import Any

from ..trees import KeyPath

State = dict[Any, Any]

FORMAT = "param_state_sharding_type"  # Only the distributed optimizer has it.
MASTERS = "fp32_from_fp16_params"  # Only the plain one for 16-bit weights has it.
STUB = "is_stub_optimizer"


def chains_in(state: Any) -> dict[KeyPath, State]:
    """Each chain by its path. The common state alone lacks some of the keys that show one."""
    if isinstance(state, dict) and any(map(_is_optimizer, parts_in(state).values())):
        return {(): state}
    return {
        (key, *path): chain
        for key, child in children(state)
        for path, chain in chains_in(child).items()
    }


def parts_in(chain: State) -> dict[KeyPath, State]:
    """Each optimizer of a chain, by its path within it. Chains may be nested."""
    if not chain or not all(type(k) is int and isinstance(v, dict) for k, v in chain.items()):
        return {(): chain}
    return {(key, *path): part for key in chain for path, part in parts_in(chain[key]).items()}


def inner_state(part: State) -> State:
    """That of torch's optimizer within Megatron's. Empty where each rank saves its own."""
    inner = part.get("optimizer", part)
    return inner if holds_groups(inner) else {}


def groups_in(part: State) -> list[State]:
    groups: list[State] = inner_state(part).get("param_groups", [])
    return groups


def holds_groups(node: Any) -> bool:
    """Whether it has parameter groups of Megatron's making."""
    groups = node.get("param_groups") if isinstance(node, dict) else None
    if not (groups and isinstance(groups, list)):
        return False
    return all(
        isinstance(each, dict) and each.keys() & {"wd_mult", "pre_wd_mult"} for each in groups
    )


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    """Those that may hold an optimizer's state."""
    if isinstance(node, dict | list):
        pairs = node.items() if isinstance(node, dict) else enumerate(node)
        yield from ((key, child) for key, child in pairs if isinstance(child, dict | list))


def dict_at(state: Any, path: KeyPath) -> State:
    """Empty if there is none."""
    for key in path:
        state = dict(children(state)).get(key)
    return state if isinstance(state, dict) else {}


def _is_optimizer(part: State) -> bool:
    return FORMAT in part or MASTERS in part or holds_groups(part)
