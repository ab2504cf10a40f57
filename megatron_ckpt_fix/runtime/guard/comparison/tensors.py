"""Weights, buffers and the tensors of the optimizer's state."""

from collections import defaultdict

from ... import components
from ...wording import counted
from .findings import Findings, Pair, some

_OF_MODEL = components.WEIGHTS, components.BUFFERS
_Entry = list[str]  # As `merging` makes it. It is empty for a tensor that could not be read.


def compare_tensors(pair: Pair, unasked: dict[str, str], found: Findings) -> None:
    """`unasked` has the reason for each tensor that the job has left out."""
    saved = pair.saved["tensors"]
    equal, reasons = 0, defaultdict(list)
    for name, reason in sorted(unasked.items()):
        reasons[reason].append(name)
    has_optimizer = any(component in saved for component in components.OF_OPTIMIZER)
    for component in pair.live["tensors"]:
        if has_optimizer or component not in components.OF_OPTIMIZER:
            equal += _compare_component(pair, component, reasons, found)
    _find_absent(pair, unasked, reasons, found)
    if equal:
        found.equal.append(counted(equal, "tensor"))
    found.left_out += [f"{some(names)} ({reason})" for reason, names in reasons.items()]
    if not pair.intent.optimizer:
        found.left_out.append("optimizer state (not loaded)")
    elif not has_optimizer:
        found.left_out.append("optimizer state (no fingerprints)")


def _compare_component(
    pair: Pair, component: str, reasons: dict[str, list[str]], found: Findings
) -> int:
    """Returns the number of equal tensors."""
    equal = 0
    differing: list[str] = []
    narrowed: list[str] = []
    uneven: list[str] = []
    for name, now in pair.live["tensors"][component].items():
        before = pair.saved["tensors"].get(component, {}).get(name)
        if component in components.OF_OPTIMIZER and _is_narrowed(pair, before, now):
            narrowed.append(name)
        elif reason := _why_incomparable(pair, before, now):
            reasons[reason].append(f"{component} of {name}".removeprefix("weights of "))
        elif before[0] == now[0] and before[2:] == now[2:]:
            equal += bool(now[1].split(" ")[1])  # Absent state is equal, but no tensor.
        else:
            is_uneven = before[2:] and "local" not in now[1]
            (uneven if is_uneven else differing).append(name)
    problems = {
        "differ": differing,
        "lost their float32 bits": narrowed,
        "differed between ranks at the save, and one copy was kept": uneven,
    }
    texts = [f"{component} {text} ({some(names)})" for text, names in problems.items() if names]
    found.problems += texts
    if component in _OF_MODEL:
        found.other_weights += texts
    return equal


def _is_narrowed(pair: Pair, before: _Entry | None, now: _Entry) -> bool:
    """In a model whose own dtypes have stayed."""
    if not (before and now and before[1].endswith(" float32") and now[1].endswith("float16")):
        return False
    old, new = (each["tensors"].get(components.WEIGHTS, {}) for each in (pair.saved, pair.live))
    return all(old[name][1:2] == new[name][1:2] for name in old.keys() & new.keys())


def _why_incomparable(pair: Pair, before: _Entry | None, now: _Entry) -> str:
    if before == [] or now == []:
        return "quantized, distributed or freed"
    if before is None:
        return "not saved, or not loaded"
    (shape, dtype), (new_shape, new_dtype) = before[1].split(" "), now[1].split(" ")
    if "local" in (shape, new_shape) and not (shape == new_shape and pair.same_layout):
        return "not loaded" if pair.same_layout else "another layout"
    if shape != new_shape or (dtype and new_dtype and dtype != new_dtype):
        return "another shape or dtype"
    return ""


def _find_absent(
    pair: Pair, unasked: dict[str, str], reasons: dict[str, list[str]], found: Findings
) -> None:
    """Saved tensors that this job lacks. Its model may be a part of the saved one."""
    saved, live = pair.saved["tensors"], pair.live["tensors"]

    def absent(component: str) -> list[str]:
        return sorted(saved.get(component, {}).keys() - live.get(component, {}).keys())

    if weights := [name for each in _OF_MODEL for name in absent(each) if name not in unasked]:
        reasons["not in this job"] += weights
    trained = live.get(components.FIRST_MOMENTS, {})
    if lost := [n for n in absent(components.OTHER_STATE) if n.rpartition(" ")[0] in trained]:
        if pair.same_setup:
            found.problems.append(f"{components.OTHER_STATE} is missing ({some(lost)})")
        else:
            reasons["not in this job"] += lost
