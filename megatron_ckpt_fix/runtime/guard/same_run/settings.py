"""Describes and compares the settings that a job's arithmetic depends on."""

import json
import sys
from collections.abc import Callable
from typing import Any

from ... import kinds
from ...wording import some_of
from . import harmless, overruled
from .baseline import baseline_of
from .findings import Findings
from .options import is_of_bridge, name_of, option, read

Run = dict[str, Any]


def describe(options: Any, is_own_loop: bool, resumed: bool) -> Run:
    baseline = baseline_of(options)
    if resumed and baseline.has_rival and not is_own_loop:
        return {"settings_unread": "this process has loaded several configurations"}
    now, first = read(options, megatrons_only=not is_own_loop), baseline.settings
    run: Run = {
        "release": getattr(sys.modules.get("megatron.core"), "__version__", ""),
        "bridge": is_of_bridge(options),
        # What the job changes as it runs is state, which it may well restore in its own time.
        "settings": {name: value for name, value in now.items() if first.get(name, value) == value},
    }
    if resumed:
        run["overrides"] = bool(option(options, "override_opt_param_scheduler"))
        if configured := baseline.configured:
            run |= {"overruled": configured.overruled(), "in_groups": configured.options()}
    return run


def compare(
    saved: Run, live: Run, findings: Findings, with_data_order: bool, same_layout: bool
) -> None:
    """`with_data_order` is for a job whose samples could not be compared."""
    if remarks := list(overruled.remarks(live.get("overruled", []), live.get("bridge", False))):
        findings.remarks[kinds.SETTINGS] = remarks

    def is_meant(name: str) -> bool:
        if harmless.WITH_THE_LAYOUT.match(name):
            return not same_layout
        return bool(live.get("overrides") and harmless.OF_SCHEDULER.match(name))

    def counts(name: str) -> bool:
        if harmless.OF_DATA_ORDER.match(name):
            return with_data_order
        is_elsewhere = harmless.OF_DATA.match(name) or name in live.get("in_groups", ())
        return not (is_meant(name) or is_elsewhere)

    if not saved.get("settings", {}).keys() & live.get("settings", {}).keys():
        if reason := live.get("settings_unread") or ("settings" in live and "not recorded"):
            findings.left_out.append(f"settings ({saved.get('settings_unread', reason)})")
    elif changed := changes(saved, live, counts):
        findings.add_difference(kinds.SETTINGS, f"settings: {some_of(changed, 20, in_order=True)}")
    elif meant := changes(saved, live, is_meant):
        findings.changed.append(f"settings ({some_of(meant, in_order=True)})")
    else:
        findings.equal.append("settings")


def changes(saved: Run, live: Run, counts: Callable[[str], object]) -> list[str]:
    """Of the settings that both jobs have. One that is kept in two places is named once."""
    before, now = saved.get("settings", {}), live.get("settings", {})
    texts: dict[str, str] = {}
    for path in sorted(before.keys() & now.keys(), key=lambda path: (path.count("."), path)):
        old, new = before[path], now[path]
        if old == new or not counts(name_of(path)):
            continue
        # Another release may spell a value in another way, or fill in a default at another time.
        if saved["release"] == live["release"] or _form(old) == _form(new):
            values = f"is {json.dumps(new)}, was {json.dumps(old)}"
            text = f"{path} has changed" if '"#' in values else f"{path} {values}"
            texts.setdefault(f"{name_of(path)} {values}", text)
    return list(texts.values())


def _form(value: Any) -> type:
    return float if type(value) is int else type(value)
