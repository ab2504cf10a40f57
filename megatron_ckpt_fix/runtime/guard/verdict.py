"""Compares the fingerprints of a resumed job with the saved ones, and words the outcome."""

import functools
import json
from collections import defaultdict
from typing import Any, NamedTuple

from .. import components
from ..wording import counted, some_of
from .record_file import PlainSnapshot, Record, merge

# What a scheduler writes into the groups.
_SCHEDULED = ("weight_decay", "start_wd", "end_wd")
_FACTS = (
    components.STEPS,
    components.RATES,
    components.SETTINGS,
    components.SCHEDULER,
    components.LOSS_SCALE,
    components.POSITION,
)

_some = functools.partial(some_of, shown=2, in_order=True)  # The verdict must stay one line.


class Intent(NamedTuple):
    """What the job asked the load for. The rest may differ without an alarm."""

    optimizer: bool
    scheduler: bool
    random: bool
    overrides: bool  # The scheduler keeps this job's settings.
    superseded: bool = False  # A further load followed, which the guard could not watch.


class Verdict:
    def __init__(
        self, saved: Record | None, snapshots: list[PlainSnapshot], intents: list[Intent]
    ) -> None:
        self.problems: list[str] = []
        self._equal: list[str] = []
        self._left_out: list[str] = []
        self._changed: list[str] = []
        self._saved, self._live = saved, merge(snapshots)
        self._intent = Intent(*map(any, zip(*intents, strict=True)))
        self._unasked = {
            name: why for snapshot in snapshots for name, why in snapshot["left_out"].items()
        }
        flaws: dict[str, list[str]] = defaultdict(list)
        for snapshot in snapshots:
            for flaw, names in snapshot["flaws"].items():
                flaws[flaw] += names
        self.problems += [f"{flaw} ({_some(names)})" for flaw, names in flaws.items()]
        self.errors = [*(saved or {}).get("errors", ()), *self._live["errors"]]
        if self._intent.superseded:
            self.problems.clear()
        elif saved and not self.errors:
            self._same_setup = saved["setup"] == self._live["setup"]
            self._same_layout = all(saved[k] == self._live[k] for k in ("ranks", "layout"))
            self._compare_tensors(saved["tensors"])
            self._compare_facts(saved)
            self._compare_streams(saved["random"])

    def __str__(self) -> str:
        kind = "resume" if self._intent.optimizer else "weights-only load"
        if self._intent.superseded:
            return (
                "an earlier load is not verified either, since this load came before its first step"
            )
        facts = self._saved["facts"] if self._saved and self._intent.optimizer else []
        at = [f"iteration {f[1]['iteration']}" for f in facts if f[0] == components.POSITION][:1]
        if self.problems:
            return (
                f"{kind} is not exact{''.join(f' at {each}' for each in at)}: "
                f"{'; '.join(self.problems)}. `megatron-ckpt-fix doctor` shows whether a fix is "
                "off, and `run --trace` with `parity` what it does to the run"
            )
        if self.errors:
            return f"{kind} not verified: the guard cannot read this job's state: {self.errors[0]}"
        if not self._saved:
            return f"{kind} not verified: the checkpoint was saved without the guard's fingerprints"
        lists = {
            f"{kind} verified": [*at, *self._equal] if self._equal else [],
            f"{kind} not verified": [] if self._equal else ["nothing could be compared"],
            "New in this job": self._changed,
            "Not compared": self._left_out,
        }
        return ". ".join(f"{title}: {', '.join(items)}" for title, items in lists.items() if items)

    def _compare_tensors(self, saved: dict[str, Any]) -> None:
        equal, reasons = 0, defaultdict(list)
        for name, reason in sorted(self._unasked.items()):
            reasons[reason].append(name)
        has_optimizer = any(component in saved for component in components.OF_OPTIMIZER)
        for component, entries in self._live["tensors"].items():
            if component in components.OF_OPTIMIZER and not has_optimizer:
                continue
            differing: list[str] = []
            narrowed: list[str] = []
            uneven: list[str] = []
            for name, now in entries.items():
                before = saved.get(component, {}).get(name)
                if component in components.OF_OPTIMIZER and self._is_narrowed(saved, before, now):
                    narrowed.append(name)
                elif reason := self._why_incomparable(before, now):
                    reasons[reason].append(f"{component} of {name}".removeprefix("weights of "))
                elif before[0] == now[0] and before[2:] == now[2:]:
                    equal += bool(now[1].split(" ")[1])  # Absent state is equal, but no tensor.
                else:
                    is_uneven = before[2:] and "local" not in now[1]
                    (uneven if is_uneven else differing).append(name)
            if differing:
                self.problems.append(f"{component} differ ({_some(differing)})")
            if narrowed:
                self.problems.append(f"{component} lost their float32 bits ({_some(narrowed)})")
            if uneven:
                flaw = f"{component} differed between ranks at the save, and one copy was kept"
                self.problems.append(f"{flaw} ({_some(uneven)})")
        self._find_absent(saved, reasons)
        if equal:
            self._equal.append(counted(equal, "tensor"))
        self._left_out += [f"{_some(names)} ({reason})" for reason, names in reasons.items()]
        if not self._intent.optimizer:
            self._left_out.append("optimizer state (not loaded)")
        elif not has_optimizer:
            self._left_out.append("optimizer state (no fingerprints)")

    def _is_narrowed(self, saved: dict[str, Any], before: list[str] | None, now: list[str]) -> bool:
        """In a model whose own dtypes have stayed."""
        if not (before and now and before[1].endswith(" float32") and now[1].endswith("float16")):
            return False
        old, new = (each.get(components.WEIGHTS, {}) for each in (saved, self._live["tensors"]))
        return all(old[name][1:2] == new[name][1:2] for name in old.keys() & new.keys())

    def _find_absent(self, saved: dict[str, Any], reasons: dict[str, list[str]]) -> None:
        """Saved tensors that this job lacks. Its model may be a part of the saved one."""
        live = self._live["tensors"]
        for component in (components.WEIGHTS, components.BUFFERS):
            absent = saved.get(component, {}).keys() - live.get(component, {}).keys()
            if absent := sorted(absent - self._unasked.keys()):
                reasons["not in this job"] += absent
        trained = live.get(components.FIRST_MOMENTS, {})
        absent = (
            saved.get(components.OTHER_STATE, {}).keys()
            - live.get(components.OTHER_STATE, {}).keys()
        )
        if lost := sorted(name for name in absent if name.rpartition(" ")[0] in trained):
            if self._same_setup:
                self.problems.append(f"{components.OTHER_STATE} is missing ({_some(lost)})")
            else:
                reasons["not in this job"] += lost

    def _why_incomparable(self, before: list[str] | None, now: list[str]) -> str:
        if before == [] or now == []:
            return "quantized, distributed or freed"
        if before is None:
            return "not saved, or not loaded"
        (shape, dtype), (new_shape, new_dtype) = before[1].split(" "), now[1].split(" ")
        if "local" in (shape, new_shape) and not (shape == new_shape and self._same_layout):
            return "not loaded" if self._same_layout else "another layout"
        if shape != new_shape or (dtype and new_dtype and dtype != new_dtype):
            return "another shape or dtype"
        return ""

    def _compare_facts(self, saved: Record) -> None:
        before, now = _by_setting(saved["facts"]), _by_setting(self._live["facts"])
        for component in (components.SCHEDULER, components.LOSS_SCALE):
            if self._intent.optimizer and component in before.keys() - now.keys():
                self._left_out.append(f"{component} (not loaded)")
        for component in (each for each in _FACTS if each in now):
            names = now[component].keys() & before.get(component, {}).keys()
            if not self._same_layout:
                names = {name for name in names if "(rank " not in name}
            changes = defaultdict(list)
            for name in sorted(names):
                old, new = before[component][name], now[component][name]
                # Releases add and drop settings. A copy of the step does harm by being there.
                odd = (old.keys() - new.keys() - {"step"}) | ({"step"} & new.keys())
                for setting in sorted(
                    (old.keys() & new.keys()).union(odd if self._same_setup else ())
                ):
                    if old.get(setting) != new.get(setting):
                        values = (
                            " and ".join(sorted(v.get(setting, ["absent"]))) for v in (new, old)
                        )
                        changes[setting, "{} is {}, was {}".format(setting, *values)].append(name)
            self._judge(component, changes, bool(names))

    def _judge(self, component: str, changes: dict[Any, list[str]], compared: bool) -> None:
        wrong, meant = [], []
        for (setting, text), names in changes.items():
            where = f" for {_some(names)}" if any(names) else ""
            if self._is_meant(component, setting):
                meant.append(setting)
            else:
                wrong.append(text + where)
        if wrong:
            self.problems.append(f"{component}: {_some(wrong)}")
        elif meant and component == components.SCHEDULER and not self._intent.scheduler:
            self._left_out.append(f"{component} (not loaded)")
        elif meant:
            self._changed.append(f"{component} ({', '.join(dict.fromkeys(meant))})")
        elif compared:
            self._equal.append(component)
        else:
            self._left_out.append(f"{component} (no fingerprints)")

    def _is_meant(self, component: str, setting: str) -> bool:
        if component == components.SCHEDULER:
            return not self._intent.scheduler or (self._intent.overrides and setting != "num_steps")
        is_scheduled = component == components.RATES or setting in _SCHEDULED
        return is_scheduled and (self._intent.overrides or not self._intent.scheduler)

    def _compare_streams(self, saved: dict[str, list[list[str]]]) -> None:
        live = self._live["random"]
        if not (saved and self._same_layout and live):
            reason = (
                "the start of the first step was not seen"
                if self._same_layout
                else "another layout"
            )
            self._left_out.append(f"{components.RNG} ({reason if saved else 'not saved'})")
            return
        differing = {
            stream: ranks
            for stream, digests in saved.items()
            if (ranks := _ranks_that_differ(digests, live.get(stream, [[]] * len(digests))))
        }
        if differing and not (self._intent.random and self._intent.optimizer):
            self._left_out.append(f"{components.RNG} (not loaded)")
            return
        if differing:
            numbers = [str(rank) for rank in sorted(set().union(*differing.values()))]
            self.problems.append(
                f"{components.RNG} differs ({', '.join(differing)} on rank {_some(numbers)}): it "
                "was not restored, or was drawn from before the first step began"
            )
        self._equal.append(components.RNG)
        if partly := [stream for stream, digests in saved.items() if not all(digests)]:
            self._left_out.append(
                f"{components.RNG} of {' and '.join(partly)} on some ranks (not saved)"
            )
        if unsaved := [stream for stream in live if stream not in saved]:
            self._left_out.append(f"{components.RNG} of {' and '.join(unsaved)} (not saved)")


def _ranks_that_differ(saved: list[list[str]], seen: list[list[str]]) -> list[int]:
    pairs = enumerate(zip(saved, seen, strict=True))
    return [rank for rank, (before, now) in pairs if not set(before) <= set(now)]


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
