"""Says why master weights do not round to the model's weights."""

import functools
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass

from ...runtime.disk.layout_map import ShardMap
from ...runtime.paths import COMMON
from ...runtime.wording import some_of
from ..masters.links import Link, Links
from ..reader import keys
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts
from ..workers import Team
from .findings import Report
from .staleness import measure_staleness
from .values import Mismatch

_NOT_COMPARED = "Master weights were not compared with the weights"
_QUANTISING = ("fp8_param_gather", "fp4_param_gather", "fp4_param")
_ENOUGH_FOR_A_SHARE = 64


def why_not_comparable(checkpoint: Checkpoint, facts: Facts, maps: list[ShardMap]) -> str:
    if any(facts.settings.get(name) is True for name in _QUANTISING):
        return f"{_NOT_COMPARED}, which were quantised."
    if facts.settings.get("main_params_dtype") in ("torch.float16", "torch.bfloat16"):
        return f"{_NOT_COMPARED}: they were kept in 16 bits."
    sizes = (size for name, size in facts.settings.items() if name.endswith("glu_interleave_size"))
    if any(sizes) or any(shard.interleaved for shard in maps):
        return f"{_NOT_COMPARED}: with GLU interleaving, the two are stored in different orders."
    if any(map(keys.is_gathered_state, checkpoint.objects)):
        return f"{_NOT_COMPARED}: dp_zero_gather_scatter does not show where a parameter ends."
    if checkpoint.tensors and all(map(keys.is_optimizer, checkpoint.tensors)):
        return f"{_NOT_COMPARED}, which are not in this checkpoint."
    return ""


@dataclass(frozen=True)
class Judge:
    checkpoint: Checkpoint
    facts: Facts
    links: Links
    team: Team
    report: Report

    def judge(self, found: dict[int, Mismatch]) -> list[Link]:
        """Takes mismatches by their link's number. Gives the links whose weight can be rebuilt."""
        found, links = self._without_other_encodings(found), self.links.found
        claims: dict[Item, list[int]] = defaultdict(list)
        for number, link in enumerate(links):
            claims[link.weight].append(number)
        wrong = {w: numbers for w, numbers in claims.items() if all(n in found for n in numbers)}
        if drifted := {links[n].weight for n in found} - wrong.keys():
            self.report.notes.append(
                "The ranks' copies of a replicated master weight have drifted apart, as when "
                "different kernels update them. A resume gives every rank the stored copy of: "
                f"{some_of(weight.key for weight in drifted)}."
            )
        self._judge_orphans(claims.keys())
        if not wrong:
            return []
        total = functools.reduce(Mismatch.plus, (found[numbers[0]] for numbers in wrong.values()))
        kind = self._cause([links[numbers[0]] for numbers in wrong.values()], total)
        problem = f"{total.elements:,} weights differ from their rounded master weights, in"
        self.report.add(kind, problem, (weight.key for weight in wrong))
        return [
            links[first]
            for first, *copies in wrong.values()
            if kind == "stale-weights"
            and all(found[n].elements == found[first].elements for n in copies)
        ]

    def _cause(self, wrong: list[Link], total: Mismatch) -> str:
        if not self.report.has("not-finite", "negative-second-moment", "steps-disagree"):
            measure = functools.partial(measure_staleness, self.checkpoint, self.facts)
            lags = self.team.map("Retracing the last update", measure, wrong)
            judged = (lag for lag in lags if lag.differing >= _ENOUGH_FOR_A_SHARE)
            differing, explained = map(sum, zip(*lags, strict=True))
            if explained >= 0.9 * differing and all(
                g.explained >= 0.75 * g.differing for g in judged
            ):
                return "stale-weights"
        # Values from elsewhere are as far from the weights as those are from zero.
        is_far = 2 * total.squared_error > total.squared_weights
        is_shifted = is_far and self.facts.format == "fully_reshardable"
        return "shifted-optimizer-state" if is_shifted else "masters-disagree"

    def _without_other_encodings(self, found: dict[int, Mismatch]) -> dict[int, Mismatch]:
        tensors, links = self.checkpoint.tensors, self.links.found
        bf16 = [n for n, link in enumerate(links) if tensors[link.weight.key].dtype == "bfloat16"]
        total = functools.reduce(Mismatch.plus, (found[n] for n in bf16 if n in found), Mismatch())
        are_zeros = total.squared_error == total.squared_weights
        are_remainders = (
            2 * total.elements > sum(links[n].weight.elements for n in bf16)
            and not total.has_fractions
            and not (are_zeros and any(self.facts.steps))  # They are zeros until the first update.
        )
        masters = (t for key, t in tensors.items() if keys.role_of(key).state in keys.MASTERS)
        if are_remainders or any(tensor.dtype == "int16" for tensor in masters):
            self.report.notes.append(f"{_NOT_COMPARED}: only their low 16 bits are stored.")
        excused = set(bf16) if are_remainders else {n for n in found if found[n].looks_quantised}
        if excused and not are_remainders:
            names = some_of(links[n].weight.key for n in excused)
            self.report.notes.append(f"{_NOT_COMPARED} that look quantised: {names}.")
        return {number: each for number, each in found.items() if number not in excused}

    def _judge_orphans(self, claimed: Set[Item]) -> None:
        """Masters without a weight are a fault only if a weight of their size is left over."""
        if not self.links.orphans:
            return
        # The GroupedMLP of older releases stores its weights transposed, so no masters match them.
        is_older = self.checkpoint.common.file == COMMON
        may_be_transposed = is_older and self.facts.settings.get("moe_grouped_gemm") is not False
        left = [
            key
            for key, tensor in self.checkpoint.tensors.items()
            if not keys.is_optimizer(key) and not (may_be_transposed and ".experts." in key)
            for chunk in tensor.chunks
            if chunk not in claimed and (tensor.dtype, chunk.elements) in self.links.orphan_sizes
        ]
        count = sum(elements for _, elements in self.links.orphans)
        if left:
            problem = f"{count:,} master weights match no weight. They probably belong to"
            self.report.add("masters-disagree", problem, left)
        else:
            names = some_of(key for key, _ in self.links.orphans)
            self.report.notes.append(
                f"No weight was found for {count:,} master weights, in {names}."
            )
