"""Arranges the saved settings of a chain of optimizers as this rank's own chain is arranged."""

import contextlib
import copy
from typing import Any

from ..collectives import failing_together
from ..errors import CheckpointFixError, way_to_stock
from ..group_kinds import closest_group
from ..trees import KeyPath
from .absences import NEW_OPTIMIZER, refusal
from .chains import (
    FORMAT,
    MASTERS,
    STUB,
    State,
    chains_in,
    dict_at,
    groups_in,
    parts_in,
)
from .other_ranks import all_reduce_union
from .param_groups import by_kind, marks_of, saved_counterparts

_SCALER = "grad_scaler"
_Parts = dict[KeyPath, State]


def fit_chains(common: State, template: State, validating: bool, group: Any = None) -> None:
    """Before a load. Only one that validates is sure to have every rank of the group in it."""
    with failing_together(group) if validating else contextlib.nullcontext():
        for path, chain in chains_in(template).items():
            stored = dict_at(common, path)
            saved, wanted = parts_in(stored), parts_in(chain)
            is_comparable = stored and _formats(saved) == _formats(wanted)
            if is_comparable and _outline(saved) != _outline(wanted):
                _replace(stored, _fitted(saved, wanted))


def all_reduce_chains(common: State, paths: list[KeyPath]) -> None:
    """Before a save: add the optimizers and groups that only other pipeline stages have."""
    mine: dict[tuple[KeyPath, KeyPath, Any], State] = {}
    for path in paths:
        own = parts_in(dict_at(common, path))
        mine[path, (), tuple(len(groups_in(part)) for part in own.values())] = {}
        for place, part in own.items():
            groups = groups_in(part)
            mine[path, place or (0,), None] = _with_groups(part, [])
            for kind, indices in by_kind(groups).items():
                for number, index in enumerate(indices):
                    mine[path, place or (0,), (kind, number)] = groups[index]
    known = all_reduce_union(mine, lambda new, old: STUB in old and STUB not in new)
    # Where all stages have equally many, stock can load the checkpoint, and would fail on more.
    for path in {path for path, place, _ in known.keys() - mine.keys() if not place}:
        parts: _Parts = {}
        for (chain, place, group), value in known.items():
            if chain != path or not place:
                continue
            if group is None:
                parts[place] = value
            else:
                parts[place] = _with_groups(parts[place], [*groups_in(parts[place]), value])
        _replace(_made(common, path), parts if len(parts) > 1 else {(): parts[0,]})


def _formats(parts: _Parts) -> set[str]:
    return {part[FORMAT] for part in parts.values() if FORMAT in part}


def _outline(parts: _Parts) -> dict[KeyPath, dict[Any, int]]:
    """How many groups of each kind each optimizer has."""
    return {
        place: {kind: len(each) for kind, each in by_kind(groups_in(part)).items()}
        for place, part in parts.items()
    }


def _fitted(saved: _Parts, wanted: _Parts) -> _Parts:
    """The saved parts as they are, if some group has no counterpart and Megatron can judge."""
    pool = [group for part in saved.values() for group in groups_in(part)]
    owners = {id(group): part for part in saved.values() for group in groups_in(part)}
    first = next((part for part in saved.values() if STUB not in part and part), {})
    fitted = {}
    for place, part in wanted.items():
        same = saved.get(place) or next(iter(saved.values()))
        live = groups_in(part)
        paired = saved_counterparts(live, groups_in(same)) if saved.keys() == wanted.keys() else {}
        groups = []
        for index, group in enumerate(live):
            if index not in paired and _can_be_merged(saved, wanted):
                return saved
            if not (found := paired.get(index) or closest_group(group, pool)):
                raise _refusal(group)
            groups.append(found)
        source = owners[id(groups[0])] if groups else first
        fitted[place] = {STUB: True} if STUB in part else _with_groups(source, groups)
        for own, group in zip(live, groups_in(fitted[place]), strict=True):
            group.update({key: own[key] for key in own if key.endswith("is_expert_parallel")})
        fitted[place].pop(_SCALER, None)
        if isinstance(part.get(_SCALER), dict) and _SCALER in same:  # Else it is a rank's own.
            fitted[place][_SCALER] = copy.deepcopy(same[_SCALER])
    return fitted


def _can_be_merged(saved: _Parts, wanted: _Parts) -> bool:
    return saved.keys() == wanted.keys() and all(
        FORMAT in part or len(groups_in(part)) == len(groups_in(saved[place]))
        for place, part in wanted.items()
    )


def _with_groups(part: State, groups: list[State]) -> State:
    """A copy, without the empty lists that one rank's tensors leave in the common state."""
    part = {key: value for key, value in part.items() if key not in (MASTERS, "param_state")}
    part = copy.deepcopy(part)
    inner = part.get("optimizer", part)
    if "param_groups" in inner:
        inner["param_groups"] = [copy.deepcopy(group) for group in groups]
    return part


def _replace(chain: State, parts: _Parts) -> None:
    parts = {place: dict(part) for place, part in parts.items()}  # One may be the chain itself.
    chain.clear()
    for place, part in parts.items():
        _made(chain, place).update(part)


def _made(state: Any, path: KeyPath) -> State:
    for key in path:
        state = state[key] if isinstance(state, list) else state.setdefault(key, {})
    found: State = state
    return found


def _refusal(group: State) -> CheckpointFixError:
    problem = (
        f"the checkpoint has no settings for this job's parameter group with {marks_of(group)}, or "
        "several that fit it equally. Either the job groups its parameters in another way, or "
        "Megatron 0.13 saved only the groups of the first pipeline stage. Resume with the groups "
        "of the saving job"
    )
    ways = f"{NEW_OPTIMIZER}. {way_to_stock('chain-shaped-like-rank-0')}"
    return refusal(problem, ways, ValueError)
