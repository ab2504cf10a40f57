"""What became of a stopped and resumed run, beside the run that was never stopped."""

from dataclasses import dataclass, field
from typing import Any

from ..parity.comparison import compare
from ..parity.trace import Trace
from .scenarios import STEPS


@dataclass(frozen=True)
class Judgement:
    outcome: str  # "exact", "drift", "crash", or "untested" if stock cannot even train.
    step: int | None = None  # The first step that differs.
    detail: str = ""
    cause: str = ""  # As `parity` names it.
    guard: tuple[str, ...] = field(default=(), compare=False)  # What it said of each resume.
    alarm: bool = False  # Whether it warned.

    def __str__(self) -> str:
        if self.outcome == "drift":
            return f"silent drift from step {self.step}"
        return f"{self.outcome}, but the guard warns" if self.alarm else self.outcome

    def as_json(self) -> dict[str, Any]:
        return vars(self).copy()


def judge(reference: Trace, candidate: Trace, guard: list[tuple[bool, str]]) -> Judgement:
    """`guard` has each of its lines, and whether that was a warning."""
    result = compare(reference, candidate)
    if missing := set(range(1, STEPS + 1)) - result.steps.keys():
        return Judgement("crash", detail=f"step {min(missing)} left no trace")
    lines, alarm = tuple(line for _, line in guard), any(warns for warns, _ in guard)
    if not result.mismatches:
        return Judgement("exact", guard=lines, alarm=alarm)
    differing = dict.fromkeys(mismatch.component for mismatch in result.mismatches)
    return Judgement("drift", result.first_step, ", ".join(differing), result.cause, lines, alarm)
