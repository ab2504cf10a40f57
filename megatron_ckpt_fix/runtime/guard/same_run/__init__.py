"""Whether a resumed job is the same run: its next samples, its settings and its padding."""

from typing import Any

from ... import kinds
from ...collectives import rank
from ..loop_progress import LOOP, RESUMED, SAVE, current, loop_progress
from . import data, padding, settings
from .findings import Findings
from .isolation import reason_of
from .settings import Run

__all__ = ["Findings", "compare", "describe", "merge"]


def describe(resumed: bool) -> Run:
    """This rank's part, which is empty on most ranks."""
    loop, save, progress = current(LOOP), current(SAVE), loop_progress()
    run = data.describe(loop, progress, resumed) if loop and progress else {}
    options = loop.options if loop else current(RESUMED) if resumed else save and save.options
    if options is not None and rank() == 0:
        try:
            run |= settings.describe(options, bool(loop), resumed)
        except Exception as error:
            run["settings_unread"] = reason_of(error)
        run["trains"] = bool(loop and loop.trains)
    return run


def merge(descriptions: list[Run]) -> Run:
    """The lowest rank that knows a thing speaks for all."""
    return {key: value for each in reversed(descriptions) for key, value in each.items()}


def compare(saved: dict[str, Any], live: dict[str, Any]) -> Findings:
    """Takes two whole records, of which older ones have no "run"."""
    findings = Findings([], [], [], {}, {})
    before, now = saved.get("run", {}), live.get("run", {})
    has_samples = data.compare(before, now, findings)
    with_data_order = now.get("trains", False) and not has_samples
    same_layout = all(saved.get(key) == live.get(key) for key in ("ranks", "layout"))
    settings.compare(before, now, findings, with_data_order, same_layout)
    padding.compare(saved, live, findings)
    if findings.differences.get(kinds.SETTINGS) and "settings" in findings.equal:
        findings.equal.remove("settings")
    return findings
