"""Each step is a module whose `run` takes its folder and its deadline, and returns a `Result`.

None imports Megatron at its top: a new rank unpickles their functions before it is ready for that.
"""

from typing import Any, NamedTuple


class Result(NamedTuple):
    outcome: str  # If there is no problem: "passed" for a comparison, and otherwise "measured".
    summary: str
    figures: dict[str, Any]
    problems: list[str]

    def as_json(self) -> dict[str, Any]:
        outcome = "failed" if self.problems else self.outcome
        reason = "; ".join(self.problems) or self.summary
        return {"outcome": outcome, "reason": reason, "figures": self.figures}
