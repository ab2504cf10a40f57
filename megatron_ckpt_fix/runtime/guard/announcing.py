"""Brings the ranks' snapshots to rank 0, which logs and reports the verdict."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import kinds, log, report, settings
from ..collectives import all_reduce_flags, broadcast_from_rank_0, rank
from ..disk import guard_record
from ..disk.guard_record import Record
from ..errors import Damaged
from ..garbage import collector_paused
from ..parcels import Delivery, Parcel, reduce_to_rank_0
from ..paths import AnyPath, is_local
from .merging import Merged, merge
from .packing import Packed, pack
from .snapshot import Snapshot
from .verdict import Intent, Verdict, subject_of

Reader = Callable[[], Record | None]
_Warning = tuple[str, str]  # The message and its kind.


class Origin(NamedTuple):
    """What a verdict is about. Only rank 0 has the record, or knows what is wrong with it."""

    checkpoint: str
    model: str
    record: Record | None = None
    damage: str = ""

    def line(self, text: str) -> str:
        return f"{text}. Loaded from {self.checkpoint}{self.model and f' into {self.model}'}"


class Evidence(NamedTuple):
    origin: Origin
    snapshot: Snapshot
    intent: Intent


@collector_paused()
def origin_of(checkpoint: AnyPath, model: str, read: Reader | None = None) -> Origin:
    """It reads the record now, before a later save removes it."""
    origin = Origin(str(checkpoint), model)
    if rank() != 0 or not (read or is_local(checkpoint)):
        return origin
    try:
        return origin._replace(record=read() if read else guard_record.read(Path(checkpoint)))
    except (Damaged, OSError) as error:
        return origin._replace(damage=str(error))


@collector_paused()
def reduce_and_judge(loads: Sequence[Evidence]) -> None:
    """Takes the loads into one model, of which any may be the one that it trains from."""
    snapshots = [load.snapshot.as_plain() for load in loads]
    parcels: list[Parcel] = []
    for load, snapshot in zip(loads, snapshots, strict=True):
        parcels += Parcel.of(tuple(load.intent)), *pack(snapshot)
    has_record = any(load.origin.record for load in loads)
    has_news = has_record or any(each["flaws"] or each["errors"] for each in snapshots)
    # With nothing to compare and nothing to tell, rank 0's own snapshot gives the same line.
    received = reduce_to_rank_0(parcels) if any(all_reduce_flags(has_news)) else None

    def judge() -> None:
        verdicts, deliveries = [], iter(received or map(Delivery.of_one_rank, parcels))
        for load in loads:
            intents = [Intent(*each) for each in next(deliveries).distinct_values()]
            merged = merge([next(deliveries) for _ in Packed._fields])
            verdicts.append((load.origin, _verdict(load.origin.record, merged, intents)))
        _warn_of_all([each for pair in _in_use(verdicts) for each in _announce(*pair)])

    broadcast_from_rank_0(judge)  # So rank 0's strict mode is every rank's.


def announce_unverified(origin: Origin, is_resume: bool, text: str, kind: str = "") -> None:
    """For a load that gets no comparison. It is a note, unless it has a kind of warning."""
    line = origin.line(text)
    _report(origin, "not-verified", is_resume, line)
    if kind == kinds.UNVERIFIED:
        log.unverified(line)
    elif kind:
        log.warn(line, kind)
    else:
        log.log_note(line)


def _verdict(saved: Record | None, merged: Merged, intents: list[Intent]) -> Verdict:
    """A failure of the comparison is a warning, and must not cost the job its resume."""
    try:
        return Verdict(saved, merged, intents)
    except Exception as error:
        verdict = Verdict(None, merged, intents)
        verdict.errors.append(f"{type(error).__name__}: {error}")
        return verdict


def _in_use(verdicts: list[tuple[Origin, Verdict]]) -> list[tuple[Origin, Verdict]]:
    """One load for each set of weights. A reference or a teacher has been swapped out again."""

    def plausibility(pair: tuple[Origin, Verdict]) -> tuple[bool, ...]:
        origin, verdict = pair
        has_record = verdict.has_record or bool(origin.damage)
        return not verdict.excuse, not verdict.has_other_weights, has_record

    kept: list[tuple[Origin, Verdict]] = []
    for origin, verdict in sorted(verdicts, key=plausibility, reverse=True):
        has_flaw = verdict.problems and not verdict.has_other_weights
        if has_flaw or not any(verdict.weights & other.weights for _, other in kept):
            kept.append((origin, verdict))
    return kept


def _announce(origin: Origin, verdict: Verdict) -> list[_Warning]:
    """Logs a note itself, and returns the warnings."""
    warnings = [(text, kind) for kind, text in verdict.warnings().items()]
    outcome = "not-exact" if warnings else "verified" if verdict.is_verified else "not-verified"
    text = str(verdict)
    if origin.damage:
        damage = f"{subject_of(verdict.is_resume)} not verified: {origin.damage}"
        text = text if warnings else damage
        warnings.append((damage, kinds.STORAGE))
    elif verdict.errors and not warnings:
        warnings.append((text, kinds.STORAGE))
    _report(origin, outcome, verdict.is_resume, origin.line(text), verdict.iteration)
    if not warnings:
        is_unverified = verdict.is_resume and not verdict.is_verified
        (log.unverified if is_unverified else log.log_note)(origin.line(text))
    warnings += [(each, kind) for kind, texts in verdict.remarks.items() for each in texts]
    return [(origin.line(each), kind) for each, kind in warnings]


def _warn_of_all(warnings: list[_Warning]) -> None:
    """One that is raised must not hide the others."""
    fatal = next((each for each in warnings if settings.strict(each[1])), None)
    for each in warnings:
        if each is not fatal:
            log.log_warning(*each)
    if fatal:
        log.warn(*fatal)


def _report(
    origin: Origin, outcome: str, is_resume: bool, line: str, iteration: int | None = None
) -> None:
    about = {"checkpoint": origin.checkpoint, "model": origin.model, "iteration": iteration}
    report.record("verdict", outcome=outcome, resume=is_resume, **about, message=line)
