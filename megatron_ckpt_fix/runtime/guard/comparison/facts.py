"""The small values: steps, rates, group settings, the scheduler, loss scale and position."""

import json
from collections import defaultdict
from typing import Any

from ... import components
from ...disk.guard_record import Record
from .findings import Findings, Intent, Pair, some

# What a scheduler writes into the groups.
_SCHEDULED = ("weight_decay", "start_wd", "end_wd")
# Without expert parallelism, the experts are in the groups of the dense parameters.
_OF_THE_LAYOUT = ("is_expert_parallel", "pre_is_expert_parallel")
_FACTS = (
    components.STEPS,
    components.RATES,
    components.SETTINGS,
    components.SCHEDULER,
    components.LOSS_SCALE,
    components.POSITION,
)
_Changes = dict[tuple[str, str], list[str]]  # By setting and wording: the parameters.


def compare_facts(pair: Pair, found: Findings) -> None:
    before, now = _by_setting(pair.saved["facts"]), _by_setting(pair.live["facts"])
    if pair.intent.optimizer:
        for component in (components.SCHEDULER, components.LOSS_SCALE):
            if component in before.keys() - now.keys():
                found.left_out.append(f"{component} (not loaded)")
        if not pair.intent.scheduler and (effect := _effect_of_unloaded_scheduler(pair)):
            found.problems.append(effect)
    for component in (each for each in _FACTS if each in before.keys() | now.keys()):
        if component == components.POSITION:
            _compare_position(pair, found)
        elif component in now:
            names = now[component].keys() & before.get(component, {}).keys()
            if not pair.same_layout:
                names = {name for name in names if "(rank " not in name}
            changes: _Changes = defaultdict(list)
            for name in sorted(names):
                old, new = before[component][name], now[component][name]
                for change in _changes(old, new, pair.same_setup):
                    if pair.same_layout or change[0] not in _OF_THE_LAYOUT:
                        changes[change].append(name)
            _judge(component, changes, bool(names), pair.intent, found)


def saved_iteration(saved: Record) -> int | None:
    """A loop that does not count in Megatron's way leaves it at 0."""
    return _first_fact(saved, components.POSITION).get("iteration") or None


def _first_fact(record: Record, component: str) -> dict[str, Any]:
    return next((values for kind, values, _ in record["facts"] if kind == component), {})


def _changes(
    old: dict[str, set[str]], new: dict[str, set[str]], same_setup: bool
) -> list[tuple[str, str]]:
    # Releases add and drop settings. A copy of the step does harm by being there.
    odd = (old.keys() - new.keys() - {"step"}) | ({"step"} & new.keys())
    changes = []
    for setting in sorted((old.keys() & new.keys()).union(odd if same_setup else ())):
        if old.get(setting) != new.get(setting):
            now, was = (" and ".join(sorted(v.get(setting, ["absent"]))) for v in (new, old))
            changes.append((setting, f"{setting} is {now}, was {was}"))
    return changes


def _compare_position(pair: Pair, found: Findings) -> None:
    """Either side may know only a part of it."""
    if not pair.intent.optimizer:
        return
    old, new = (
        _by_setting(each["facts"]).get(components.POSITION, {}).get("", {})
        for each in (pair.saved, pair.live)
    )
    changes = _changes(old, new, same_setup=False)
    if changes:
        found.problems.append(f"{components.POSITION}: {some(text for _, text in changes)}")
    elif old.keys() & new.keys() and saved_iteration(pair.saved):
        found.equal.append(components.POSITION)
    else:
        found.left_out.append(f"{components.POSITION} (unknown, or moved by an option)")


def _judge(
    component: str, changes: _Changes, compared: bool, intent: Intent, found: Findings
) -> None:
    wrong, meant = [], []
    for (setting, text), names in changes.items():
        where = f" for {some(names)}" if any(names) else ""
        if _is_meant(component, setting, intent):
            meant.append(setting)
        else:
            wrong.append(text + where)
    if wrong:
        found.problems.append(f"{component}: {some(wrong)}")
    elif meant and component == components.SCHEDULER and not intent.scheduler:
        found.left_out.append(f"{component} (not loaded)")
    elif meant:
        found.changed.append(f"{component} ({', '.join(dict.fromkeys(meant))})")
    elif compared:
        found.equal.append(component)
    else:
        found.left_out.append(f"{component} (no fingerprints)")


def _is_meant(component: str, setting: str, intent: Intent) -> bool:
    if component == components.SCHEDULER:
        return not intent.scheduler or (intent.overrides and setting != "num_steps")
    is_scheduled = component == components.RATES or setting in _SCHEDULED
    return is_scheduled and (intent.overrides or not intent.scheduler)


def _effect_of_unloaded_scheduler(pair: Pair) -> str:
    """It has none where the schedule is flat from both counts on."""
    old, new = (_first_fact(each, components.SCHEDULER) for each in (pair.saved, pair.live))
    was, now = old.get("num_steps"), new.get("num_steps")
    if was is None or now is None or was == now:
        return ""
    if not (part := _moving_part(new) or _moving_part(old)):
        return ""
    return (
        f"the scheduler was not loaded: its count is {now}, was {was}, so the {part} "
        f"{'starts again' if now < was else 'skips ahead'}. Load the scheduler's state too, as "
        "verl does with use_checkpoint_opt_param_scheduler=True"
    )


def _moving_part(schedule: dict[str, Any]) -> str:
    def is_before(end: str) -> bool:
        return bool(schedule["num_steps"] < (schedule.get(end) or 0))

    def differ(first: str, last: str) -> bool:
        return bool(schedule.get(first) != schedule.get(last))

    if is_before("lr_warmup_steps"):
        return "warm-up"
    decays = schedule.get("lr_decay_style") != "constant" and differ("max_lr", "min_lr")
    if decays and is_before("lr_decay_steps"):
        return "decay of the learning rate"
    if differ("start_wd", "end_wd") and is_before("wd_incr_steps"):
        return "schedule of the weight decay"
    return ""


def _by_setting(facts: list[Any]) -> dict[str, dict[str, dict[str, set[str]]]]:
    """By component, parameter and setting: the values that the ranks have."""
    found: dict[str, dict[str, dict[str, set[str]]]] = {}
    for component, settings, names in facts:
        texts = {setting: _as_text(value) for setting, value in settings.items()}
        for name in names:
            values = found.setdefault(component, {}).setdefault(name, {})
            for setting, text in texts.items():
                values.setdefault(setting, set()).add(text)
    return found


def _as_text(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value)
