"""Adam's step in the common state, which is rank 0's even where that rank counts no steps."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from .. import kinds
from ..collectives import all_reduce_flags
from ..group_kinds import setting_of
from ..joint_save import all_reduce_and_ask
from ..log import log_warning, warn
from ..trees import OF_MEGATRON, KeyPath, leaves
from .chains import (
    FORMAT,
    State,
    chains_in,
    children,
    dict_at,
    groups_in,
    holds_groups,
    inner_state,
    parts_in,
)
from .other_ranks import all_reduce_union
from .param_groups import by_kind

_PER_PARAMETER = "common_step"  # For an optimizer that counts for each parameter, as torch's does.
_LOST = (
    "the checkpoint has Adam's moments but not its step, because the rank that wrote it trained "
    "no parameters. The step restarts at 0, so the next updates have the wrong bias correction. "
    "To correct that, set 'step' in each loaded parameter group (or 'common_step' in the state, "
    "where it has that key) to the number of updates made"
)


def all_reduce_steps(common: State) -> None:
    """Before a save: each count becomes the highest that any rank has for it."""
    inners = dict(_inner_states(common))
    groups = {
        (path, kind, number): inner["param_groups"][index]
        for path, inner in inners.items()
        for kind, indices in by_kind(inner["param_groups"]).items()
        for number, index in enumerate(indices)
    }
    mine: dict[Any, Any] = {key: group.get("step") for key, group in groups.items()}
    mine |= {path: inner.get("state", {}).get(_PER_PARAMETER) for path, inner in inners.items()}
    counted = {key: step for key, step in mine.items() if step is not None}

    def level(lowest_digest: int, highest_digest: int) -> None:
        if lowest_digest == highest_digest:  # As in most jobs.
            return
        for key, step in all_reduce_union(counted, lambda new, old: int(new) > int(old)).items():
            if key not in mine or (key in counted and int(step) == int(counted[key])):
                continue
            if key in groups:
                groups[key]["step"] = step
            else:
                inners[key].setdefault("state", {})[_PER_PARAMETER] = step

    digest = hashlib.blake2b(repr(counted).encode(), digest_size=7).digest()
    all_reduce_and_ask(int.from_bytes(digest, "big"), level)


def complete_steps(common: State, template: State) -> list[KeyPath]:
    """Before a load: what was empty on rank 0 takes the step of the rest of its chain.

    Returns the paths of the chains whose groups are rank 0's.
    """
    paths = []
    for path, chain in chains_in(template).items():
        wanted = (inner_state(part).get("state", {}) for part in parts_in(chain).values())
        is_wanted = any(_PER_PARAMETER in state for state in wanted)
        stored = dict_at(common, path)
        for parts in _stepping_together(stored):
            _complete_groups(parts)
            _complete_per_parameter(parts, is_wanted)
        if any(map(groups_in, parts_in(stored).values())):
            paths.append(path)
    return paths


def level_steps(groups: list[State]) -> None:
    """The distributed optimizer has one step. A group without a shard on a rank falls behind."""
    if step := _highest(group.get("step") for group in groups):
        for group in groups:
            if int(group.get("step") or 0) < int(step):
                group["step"] = copy.deepcopy(step)


def warn_of_lost_steps(
    loaded: State, paths: list[KeyPath], validating: bool, group: Any = None
) -> None:
    """Only a load that validates is sure to have every rank of the group in it."""
    chains = (dict_at(loaded, path) for path in paths)
    is_lost = any(
        _has_lost_its_step(each) for chain in chains for each in _stepping_together(chain)
    )
    if validating and any(all_reduce_flags(is_lost, group=group)):
        warn(_LOST, kinds.STATE)
    elif is_lost:
        log_warning(_LOST, kinds.STATE)


def _stepping_together(chain: State) -> list[list[State]]:
    """Only an optimizer for experts shows a chain. An actor and a critic may be numbered too."""
    siblings = defaultdict(list)
    for place, part in parts_in(chain).items():
        siblings[place[:-1]].append(part)
    together = []
    for parts in siblings.values():
        together += [parts] if any(map(_is_for_experts, parts)) else [[part] for part in parts]
    return together


def _is_for_experts(part: State) -> bool:
    groups = groups_in(part)
    return bool(groups) and all(setting_of(group, "is_expert_parallel") for group in groups)


def _complete_groups(parts: list[State]) -> None:
    if not (step := _highest(group.get("step") for part in parts for group in groups_in(part))):
        return
    for part in parts:
        for group in groups_in(part):
            if (own := group.get("step")) is None:
                is_behind = "bias_correction" in group  # Muon, for one, counts no steps.
            else:  # An empty group keeps what it last loaded. The plain optimizer's may differ.
                is_behind = FORMAT in part or bool(group.get("is_expert_parallel"))
                is_behind &= int(own) < int(step)
            if is_behind:
                group["step"] = copy.deepcopy(step)


def _complete_per_parameter(parts: list[State], is_wanted: bool) -> None:
    inners = [inner for part in parts if (inner := inner_state(part))]
    step = _highest(inner.get("state", {}).get(_PER_PARAMETER) for inner in inners)
    if not (step or is_wanted):
        return  # A fork may keep the steps among its sharded tensors.
    for inner in inners:
        if "amsgrad" in inner["param_groups"][0] and not inner.get("state"):  # torch's Adam.
            inner["state"] = {_PER_PARAMETER: copy.deepcopy(step) if step else torch.tensor(0.0)}


def _has_lost_its_step(parts: list[State]) -> bool:
    groups = [group for part in parts for group in groups_in(part)]
    is_adam = any(group.keys() & {"bias_correction", "amsgrad"} for group in groups)
    if not is_adam or _highest(group.get("step") for group in groups):
        return False
    found = [(path, leaf) for path, leaf in leaves(parts, OF_MEGATRON) if leaf is not None]
    if any(torch.as_tensor(v).any() for path, v in found if path[-1] in ("step", _PER_PARAMETER)):
        return False
    return any(leaf.any() for path, leaf in found if "exp_avg_sq" in path and torch.is_tensor(leaf))


def _highest(steps: Any) -> Any:
    return max(filter(None, steps), key=int, default=None)


def _inner_states(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, State]]:
    if holds_groups(node):
        yield path, node
        return
    for key, child in children(node):
        yield from _inner_states(child, (*path, key))
