"""Compares two traces step by step, and names the first difference and its likely cause."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..runtime import components
from ..runtime.errors import CheckpointFixError
from .alignment import Placed, align, history
from .trace import INPUTS, STAGES, STATE, UPDATE, Step, Trace, Values

_ABSENT = "absent"
_NOTHING = Values([], [])
Key = tuple[str, str]  # A stage and a component.

CAUSES = {
    "lost-state": "state was lost at the load",
    "different-start": "the runs did not start alike: another seed, model or configuration",
    "changed-state": "something changed the state between two steps",
    "data": "different data",
    "gradients": "same state and data but different gradients: RNG or non-deterministic kernels",
    "update": "same gradients but a different update",
}


class Mismatch(NamedTuple):
    stage: str
    component: str
    rank: int
    name: str
    values: tuple[Any, Any]


@dataclass
class Comparison:
    ranks: int
    steps: dict[int, dict[Key, bool]] = field(default_factory=lambda: defaultdict(dict))  # Equal?
    resumes: dict[int, list[str]] = field(default_factory=dict)  # What was loaded before a step.
    tests_a_resume: bool = False  # One run resumed at a step that the other ran through.
    saved: set[str] = field(default_factory=set)  # The checkpoints that these runs wrote.
    unread: set[str] = field(default_factory=set)
    first_step: int | None = None
    mismatches: list[Mismatch] = field(default_factory=list)  # Those of that step.

    @property
    def cause(self) -> str:
        """A key of `CAUSES`, from the earliest stage that differs on any rank."""
        earliest = self.earliest()[0]
        if earliest.stage == STATE and self.first_step in self.resumes:
            return "lost-state"
        if earliest.stage == STATE and earliest.component != components.RNG:
            return "different-start" if self.first_step == min(self.steps) else "changed-state"
        return {INPUTS: "data", UPDATE: "update"}.get(earliest.stage, "gradients")

    def earliest(self) -> list[Mismatch]:
        """The mismatches that the others may follow from."""
        first = min(map(_order, self.mismatches))
        return [each for each in self.mismatches if _order(each) == first]


def compare(
    first: Trace, second: Trace, track: Callable[[range], Iterable[int]] = iter
) -> Comparison:
    if first.ranks != second.ranks:
        raise CheckpointFixError(
            f"{first.name} has {first.ranks} ranks and {second.name} has {second.ranks}. Parity "
            "needs the same layout in both runs"
        )
    result = Comparison(first.ranks)
    for rank in track(range(first.ranks)):
        legs = align(first.legs(rank), second.legs(rank))
        histories = list(map(history, legs))
        ours, theirs = map(_by_position, histories)
        common = sorted(ours.keys() & theirs.keys())
        for trace, (*_, last) in zip((first, second), legs, strict=True):
            # Else the steps before a resume could pass for a proof of it.
            if not (last and set(last.positions) & set(common)):
                raise _nothing_in_common(trace, rank, last, [*map(_span, (ours, theirs))])
        one, other = (_resumes(kept, common) for kept in histories)
        result.resumes |= one | other
        result.tests_a_resume |= one.keys() != other.keys()
        result.saved.update(s[0] for each in (*legs[0], *legs[1]) if each for s in each.leg.saves)
        for position in common:
            _compare_step(result, rank, position, ours[position], theirs[position])
    result.steps = dict(sorted(result.steps.items()))
    return result


def _resumes(legs: list[Placed], common: list[int]) -> dict[int, list[str]]:
    return {
        each.positions[0]: [path for path, _ in each.leg.loads if path]
        for each in legs
        if each.positions[0] in common and (each.leg.loads or each.positions[0] > 1)
    }


def _compare_step(
    result: Comparison, rank: int, position: int, ours: list[Step], theirs: list[Step]
) -> None:
    """A loop's iteration may hold several updates. A kill may have cut the last one short."""
    mismatches, equal = [], result.steps[position]
    for one, other in zip(ours, theirs, strict=False):
        for key in one.stages | other.stages:
            pair = one.stages.get(key, _NOTHING), other.stages.get(key, _NOTHING)
            found = [Mismatch(*key, rank, *each) for each in _differences(*pair)]
            equal[key] = equal.get(key, True) and not found
            mismatches += found
            if None in pair[0].values:
                result.unread.update(n for n, v in zip(*pair[0], strict=True) if v is None)
    if mismatches and (result.first_step is None or position < result.first_step):
        result.first_step, result.mismatches = position, []
    if position == result.first_step:
        result.mismatches += mismatches


def _differences(ours: Values, theirs: Values) -> Iterator[tuple[str, tuple[Any, Any]]]:
    if ours != theirs:
        one, other = (dict(zip(*each, strict=True)) for each in (ours, theirs))
        for name in one | other:
            values = one.get(name, _ABSENT), other.get(name, _ABSENT)
            if repr(values[0]) != repr(values[1]):  # A NaN equals itself here.
                yield name, values


def _order(mismatch: Mismatch) -> float:
    """Other data makes a loop draw other random numbers, so a generator comes after the inputs."""
    is_stream = mismatch.component == components.RNG
    return STAGES.index(INPUTS) + 0.5 if is_stream else STAGES.index(mismatch.stage)


def _by_position(legs: list[Placed]) -> dict[int, list[Step]]:
    steps = defaultdict(list)
    for each in legs:
        for position, step in zip(each.positions, each.leg.steps, strict=False):
            steps[position].append(step)
    return steps


def _span(steps: dict[int, Any]) -> str:
    return f"steps {min(steps)} to {max(steps)}" if steps else "no step"


def _nothing_in_common(
    trace: Trace, rank: int, last: Placed | None, spans: list[str]
) -> CheckpointFixError:
    if last:
        reason = f"the first trace has {spans[0]} and the second {spans[1]}"
    else:
        reason = "it took no step, or its weights, data and checkpoint match no other traced step"
    return CheckpointFixError(
        f"the last run in {trace.name} has no step in common with the other trace: on rank {rank} "
        f"{reason}. Trace one run straight through the checkpoint, and one resumed from it"
    )
