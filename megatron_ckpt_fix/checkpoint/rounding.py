"""Says why master weights do not round to the model's weights."""

from collections import defaultdict
from collections.abc import Set

from . import keys
from .catalogue import Item
from .facts import Facts
from .findings import Report, some_of
from .links import Link, Links
from .reader import Checkpoint
from .values import Mismatch

_NOT_COMPARED = "Master weights were not compared with the weights"
_ENOUGH_TO_JUDGE = 256


def why_not_comparable(checkpoint: Checkpoint, facts: Facts) -> str:
    if any(facts.settings.get(name) is True for name in ("fp8_param_gather", "fp4_param")):
        return f"{_NOT_COMPARED}, which were quantised."
    if facts.settings.get("main_params_dtype") in ("torch.float16", "torch.bfloat16"):
        return f"{_NOT_COMPARED}: they were kept in 16 bits."
    if any(map(keys.is_gathered_state, checkpoint.objects)):
        return f"{_NOT_COMPARED}: dp_zero_gather_scatter does not show where a parameter ends."
    return ""


def judge_rounding(
    checkpoint: Checkpoint, facts: Facts, links: Links, found: dict[int, Mismatch], report: Report
) -> list[Link]:
    """Adds to the report, and gives the links whose weight can be rebuilt."""
    found = _without_other_encodings(checkpoint, links, found, report)
    claims: dict[Item, list[int]] = defaultdict(list)
    for number, link in enumerate(links.found):
        claims[link.weight].append(number)
    wrong = {w: numbers for w, numbers in claims.items() if all(n in found for n in numbers)}
    if drifted := {links.found[n].weight for n in found} - wrong.keys():
        report.notes.append(
            "The ranks' copies of a replicated master weight differ, so a resume changes some of "
            f"the weights: {some_of(weight.key for weight in drifted)}."
        )
    _judge_orphans(checkpoint, links, claims.keys(), report)
    if not wrong:
        return []
    errors = {weight: found[numbers[0]] for weight, numbers in wrong.items()}
    problem = f"{sum(e.elements for e in errors.values()):,} weights are not their masters, rounded"
    names = (weight.key for weight in wrong)
    if _is_far(list(errors.values())):
        is_shifted = facts.format == "fully_reshardable"
        report.add("shifted-optimizer-state" if is_shifted else "masters-disagree", problem, names)
        return []
    report.add("stale-weights", problem, names)
    return [
        links.found[numbers[0]]
        for numbers in wrong.values()
        if all(found[n].elements == found[numbers[0]].elements for n in numbers)
    ]


def _without_other_encodings(
    checkpoint: Checkpoint, links: Links, found: dict[int, Mismatch], report: Report
) -> dict[int, Mismatch]:
    in_bf16 = {n for n in found if _is_bf16(checkpoint, links.found[n])}
    # Remainders differ from most weights, which tells them from a few masters that are zeros.
    differing = sum(found[n].elements for n in in_bf16)
    compared = sum(link.weight.elements for link in links.found if _is_bf16(checkpoint, link))
    are_remainders = 2 * differing > compared and not any(found[n].has_fractions for n in in_bf16)
    masters = (t for k, t in checkpoint.tensors.items() if keys.role_of(k).state in keys.MASTERS)
    if are_remainders or any(tensor.dtype == "int16" for tensor in masters):
        report.notes.append(f"{_NOT_COMPARED}: only their low halves are stored.")
    excused = in_bf16 if are_remainders else {n for n in found if found[n].looks_quantised}
    if excused and not are_remainders:
        names = some_of(links.found[n].weight.key for n in excused)
        report.notes.append(f"{_NOT_COMPARED} that look quantised: {names}.")
    return {number: each for number, each in found.items() if number not in excused}


def _is_bf16(checkpoint: Checkpoint, link: Link) -> bool:
    return checkpoint.tensors[link.weight.key].dtype == "bfloat16"


def _is_far(errors: list[Mismatch]) -> bool:
    """One update is small beside the weights. Values from elsewhere are as large as they are."""
    total = Mismatch()
    for error in errors:
        total = total.plus(error)
    judged = [total, *(e for e in errors if e.elements >= _ENOUGH_TO_JUDGE and e.squared_weights)]
    return any(2 * e.squared_error > e.squared_weights for e in judged)


def _judge_orphans(
    checkpoint: Checkpoint, links: Links, claimed: Set[Item], report: Report
) -> None:
    """Masters for which no weight was found are a fault only if a weight of their size is left."""
    if not links.orphans:
        return
    left = [
        key
        for key, tensor in checkpoint.tensors.items()
        # Grouped experts are stored transposed, so no run of masters matches them.
        if not keys.is_optimizer(key) and ".experts." not in key
        for chunk in tensor.chunks
        if chunk not in claimed and (tensor.dtype, chunk.elements) in links.wanted
    ]
    count = sum(elements for _, elements in links.orphans)
    if left:
        report.add(
            "masters-disagree", f"{count:,} master weights match no weight. Left over are", left
        )
    else:
        names = some_of(key for key, _ in links.orphans)
        report.notes.append(f"No weight was found for {count:,} master weights, in {names}.")
