"""Keeps process groups, which cannot be pickled, out of a checkpoint."""

import copy
import gc
import types
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch.distributed import ProcessGroup

_State = TypeVar("_State")

# Pickle stores these by name or by value, without following what they refer to.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, torch.Tensor)


def without_process_groups(state: _State) -> _State:
    """Dict entries that hold a group are left out; anywhere else, None takes its place.

    `state` is not changed. Only the containers that lead to a group are copied.
    """
    reachable, holders = _walk(state)
    groups = {key for key, value in reachable.items() if isinstance(value, ProcessGroup)}
    if not groups:
        return state
    to_copy: set[int] = set()
    frontier = groups
    while frontier := {holder for key in frontier for holder in holders[key]} - to_copy:
        to_copy |= frontier

    # deepcopy takes whatever is in its memo as already copied.
    memo = {key: value for key, value in reachable.items() if key not in to_copy}
    memo.update(dict.fromkeys(groups))
    result = copy.deepcopy(state, memo)
    for key in to_copy & memo.keys():
        if isinstance(reachable[key], dict):
            for name, value in reachable[key].items():
                if id(value) in groups:
                    memo[key].pop(name, None)
    return result


def _walk(root: object) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Every object within `root` by id, and the ids of the objects that hold each."""
    reachable: dict[int, Any] = {id(root): root}
    holders: dict[int, list[int]] = defaultdict(list)
    pending = [root]
    while pending:
        holder = pending.pop()
        if isinstance(holder, (ProcessGroup, *_OPAQUE)):
            continue
        for item in gc.get_referents(holder):
            holders[id(item)].append(id(holder))
            if id(item) not in reachable:
                reachable[id(item)] = item
                pending.append(item)
    return reachable, holders
