"""What the comparison of one load has come to, and its wording."""

from .. import components, kinds
from ..disk.guard_record import Record
from . import same_run
from .comparison.facts import compare_facts, saved_iteration
from .comparison.findings import Findings, Intent, Pair, some
from .comparison.streams import compare_streams
from .comparison.tensors import compare_tensors
from .merging import Merged

__all__ = ["Intent", "Verdict"]

_UNGUARDED = "the checkpoint was saved without the guard's fingerprints"
_REPLACED = "an earlier load is not verified, since a load followed that was not watched"
_ADVICE = (
    "`megatron-ckpt-fix doctor` shows whether a fix is off, and `run --trace` with `parity` what "
    "it does to the run"
)


class Verdict:
    def __init__(self, saved: Record | None, merged: Merged, intents: list[Intent]) -> None:
        live, intent = merged.record, Intent(*map(any, zip(*intents, strict=True)))
        self.is_resume, self.has_record = intent.optimizer, bool(saved)
        self.iteration = saved_iteration(saved) if saved and self.is_resume else None
        self.weights = set(live["tensors"].get(components.WEIGHTS, ()))
        self.errors = [*(saved or {}).get("errors", ()), *live["errors"]]
        self._found = found = Findings()
        self.problems = found.problems
        self.problems += [f"{flaw} ({some(names)})" for flaw, names in merged.flaws.items()]
        self._differences: dict[str, list[str]] = {}  # Of the run, and not of its state. By kind.
        self.remarks: dict[str, list[str]] = {}  # Warnings that leave the resume exact. By kind.
        if saved and not self.errors:
            pair = Pair(saved, live, intent)
            compare_tensors(pair, merged.left_out, found)
            compare_facts(pair, found)
            compare_streams(pair, set(live["drawn"]), found)
            if self.is_resume and not intent.optimizer_replaced:
                self.problems += saved.get("flaws", ())
                self._compare_runs(saved, live)
            elif saved.get("run"):
                found.left_out.append("data and settings (the load is no resume)")
        self.excuse = self._excuse(intent)
        if self.excuse:
            self.problems.clear()

    @property
    def has_other_weights(self) -> bool:
        """And no other problem."""
        return bool(self.problems) and self.problems == self._found.other_weights

    @property
    def is_verified(self) -> bool:
        return bool(self._found.equal) and not (self.warnings() or self.excuse)

    def warnings(self) -> dict[str, str]:
        """By kind, why the resume is not exact."""
        at = f" at iteration {self.iteration}" if self.iteration else ""
        causes = {kinds.STATE: [], **self._differences}
        causes[kinds.STATE] = [*self.problems, *causes[kinds.STATE]]
        return {
            kind: f"{self._subject} is not exact{at}: {'; '.join(texts)}"
            + (f". {_ADVICE}" if kind == kinds.STATE else "")
            for kind, texts in causes.items()
            if texts
        }

    def __str__(self) -> str:
        found, subject = self._found, self._subject
        if warnings := self.warnings():
            return ". ".join(warnings.values())
        if self.excuse:
            return self.excuse
        if self.errors:
            return unreadable(subject, self.errors[0])
        if not self.has_record:
            return unguarded(self.is_resume)
        at = [f"iteration {self.iteration}"] if self.iteration else []
        lists = {
            f"{subject} verified": [*at, *found.equal] if found.equal else [],
            f"{subject} not verified": [] if found.equal else ["nothing could be compared"],
            "New in this job": found.changed,
            "Not compared": found.left_out,
        }
        return ". ".join(f"{title}: {', '.join(items)}" for title, items in lists.items() if items)

    @property
    def _subject(self) -> str:
        return subject_of(self.is_resume)

    def _excuse(self, intent: Intent) -> str:
        """A line for problems that the job has caused on purpose, or may have."""
        if self.has_other_weights and not intent.new_weights:
            return (
                f"{self._subject}: the job has put the model's earlier weights back, to train those"
            )
        if intent.weights_replaced and self.has_other_weights:
            return _REPLACED
        return _REPLACED if intent.optimizer_replaced and self.problems else ""

    def _compare_runs(self, saved: Record, live: Record) -> None:
        run = same_run.compare(saved, live)
        self._found.equal += run.equal
        self._found.changed += run.changed
        self._found.left_out += run.left_out
        self._differences, self.remarks = run.differences, run.remarks


def subject_of(is_resume: bool) -> str:
    return "resume" if is_resume else "weights-only load"


def unguarded(is_resume: bool) -> str:
    """A start from converted weights is ordinary, so it must not sound like a fault."""
    if is_resume:
        return f"resume not verified: {_UNGUARDED}"
    return f"weights-only load: there is nothing to compare, since {_UNGUARDED}"


def unreadable(subject: str, error: str) -> str:
    return f"{subject} not verified: the guard cannot read this job's state: {error}"
