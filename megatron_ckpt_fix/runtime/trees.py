"""Walks nested dicts, lists and tuples, such as state dicts."""

from collections.abc import Callable, Iterator
from typing import Any

KeyPath = tuple[Any, ...]
OF_MEGATRON = (dict, list)  # Megatron looks for its sharded tensors in these alone.


def leaves(
    tree: Any,
    containers: tuple[type, ...] = (dict, list, tuple),
    is_leaf: Callable[[Any], bool] = lambda node: False,
    path: KeyPath = (),
) -> Iterator[tuple[KeyPath, Any]]:
    """Each leaf in order, with the keys that lead to it."""
    node: Any = tree
    if not isinstance(tree, containers) or is_leaf(tree):
        yield path, tree
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(child, containers, is_leaf, (*path, key))


def reachable(root: Any, containers: tuple[type, ...]) -> Iterator[Any]:
    """Every container, key and leaf. It suits a pickle's, which may nest deeply or in cycles."""
    pending, entered = [root], set()
    while pending:
        node = pending.pop()
        if id(node) in entered:
            continue
        yield node
        if isinstance(node, containers):
            entered.add(id(node))
            members: Any = node
            pending += [*members, *members.values()] if isinstance(node, dict) else members
