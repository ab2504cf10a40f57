"""Gives each step of two traces its position in the training run.

The optimizer's own step count is not used, because a bad resume can corrupt it.
Megatron-LM's and Megatron-Bridge's loops tell their iteration. Elsewhere a run counts from 1, and
a resumed one goes on from the step whose weights, checkpoint or data it has.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..runtime import components
from .trace import INPUTS, OUTPUTS, STATE, UPDATE, Leg, Step

_WEIGHTS, _MASTERS = (STATE, components.WEIGHTS), (STATE, components.MASTERS)
_Evidence = tuple[bool, bool, bool, bool, int]


class Placed(NamedTuple):
    leg: Leg
    positions: list[int]

    @classmethod
    def at(cls, leg: Leg, first: int) -> "Placed":
        """An update with no forward pass before it is a further optimizer's, in the same step."""
        begins = [(OUTPUTS, OUTPUTS) in step.stages for step in leg.steps]
        advances = (begins_step or not any(begins) for begins_step in begins[1:])
        return cls(leg, list(itertools.accumulate(advances, initial=first)))


def align(first: list[Leg], second: list[Leg]) -> list[list[Placed | None]]:
    """For each leg of each trace its positions, or None if nothing shows them."""
    legs = [leg for leg in (*first, *second) if leg.steps]
    placed = {
        id(leg): Placed(leg, [step.position or 0 for step in leg.steps])
        for leg in legs
        if all(step.position is not None for step in leg.steps)
    }
    # The longest run from scratch is the likeliest to be what the others branch from.
    waiting = sorted(legs, key=lambda leg: (bool(leg.loads), -len(leg.steps)))
    while waiting := [leg for leg in waiting if id(leg) not in placed]:
        found = ((leg, _start_of(leg, list(placed.values()))) for leg in waiting)
        leg, start = next((each for each in found if each[1] is not None), (waiting[0], None))
        if start is None and leg.loads and placed:
            break
        placed[id(leg)] = Placed.at(leg, 1 if start is None else start)
    return [[placed.get(id(leg)) for leg in trace] for trace in (first, second)]


def history(legs: list[Placed | None]) -> list[Placed]:
    """The steps that led to the last one, without those that a later load undid."""
    kept: list[Placed] = []
    for each in reversed(legs):
        if each and not kept:
            kept.append(each)
        elif each and (last := kept[-1].positions[0] - 1) in each.positions:
            kept.append(Placed(each.leg, [p for p in each.positions if p <= last]))
    return kept[::-1]


def _start_of(leg: Leg, others: list[Placed]) -> int | None:
    saved, step = _saved_at(leg, others), leg.steps[0]
    candidates: list[tuple[_Evidence, int]] = []
    if saved is not None:
        candidates.append(((False, True, False, False, 0), saved))
    for position, other in _steps(others):
        equal = {key for key, values in step.stages.items() if other.stages.get(key) == values}
        has_inputs = (INPUTS, INPUTS) in equal and bool(leg.loads)
        # After a load, initial weights may as well mean that it has lost them.
        is_telling = position > 1 or not leg.loads or len(equal) == len(step.stages)
        has_weights, has_masters = (is_telling and key in equal for key in (_WEIGHTS, _MASTERS))
        evidence = has_weights, position == saved, has_masters, has_inputs or _WEIGHTS in equal
        candidates.append(((*evidence, len(equal)), position))
        if _MASTERS in step.stages:
            follows = other.stages.get((UPDATE, components.MASTERS)) == step.stages[_MASTERS]
            candidates.append(((False, False, follows, False, 0), position + 1))
    best = max(candidates, key=lambda each: (each[0], -each[1]), default=None)
    return best[1] if best and any(best[0][:4]) else None


def _saved_at(leg: Leg, others: list[Placed]) -> int | None:
    """The position after the latest save of the checkpoint that the leg loaded."""
    saves = [
        (time, other.positions[steps - 1] + 1 if steps else other.positions[0])
        for loaded, loaded_at in leg.loads
        for other in others
        for path, time, steps in other.leg.saves
        if path == loaded and time <= loaded_at
    ]
    return max(saves)[1] if saves else None


def _steps(legs: list[Placed]) -> Iterator[tuple[int, Step]]:
    for each in legs:
        yield from zip(each.positions, each.leg.steps, strict=True)
