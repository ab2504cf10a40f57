"""Compares a stopped and resumed run with the run that was never stopped."""

from dataclasses import dataclass
from typing import Any

Trace = dict[int, dict[str, str]]  # One rank's digests, by step and component.


@dataclass(frozen=True)
class Verdict:
    outcome: str  # "exact", "drift", "crash", or "untested" if stock cannot even train.
    step: int | None = None  # The first step that differs.
    detail: str = ""

    def __str__(self) -> str:
        return f"silent drift from step {self.step}" if self.outcome == "drift" else self.outcome

    def as_json(self) -> dict[str, Any]:
        return {"outcome": self.outcome, "step": self.step, "detail": self.detail}


def compare(reference: list[Trace], candidate: list[Trace]) -> Verdict:
    """Both hold one trace for each rank. A step or a component that is missing differs."""
    if not reference or not all(reference) or len(reference) != len(candidate):
        raise ValueError("nothing to compare: a rank has no trace")
    for step in sorted(reference[0]):
        differing = {
            component: None
            for expected, found in zip(reference, candidate, strict=True)
            for component, digest in expected[step].items()
            if found.get(step, {}).get(component) != digest
        }
        if differing:
            return Verdict("drift", step, ", ".join(differing))
    return Verdict("exact")
