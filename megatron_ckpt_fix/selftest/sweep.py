"""A seeded set of scenarios in which every two options that can meet do meet."""

import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

from .scenarios import FULLY, GATHERED, LEGACY, Scenario

_MOST_RANKS = 6

AXES: dict[str, dict[str, dict[str, Any]]] = {
    "optimizer": {
        "native": {"adam": "native"},
        "fused": {"adam": "fused"},
        "precise": {"adam": "fused", "precision_aware": True, "remainders": False},
        "remainders": {"adam": "fused", "precision_aware": True},
        "offload": {"adam": "fused", "precision_aware": True, "offload": 0.5},
        "sgd": {"adam": "native", "sgd": True},
        "muon": {"adam": "native", "muon": "whole"},
        "layerwise": {"adam": "fused", "muon": "layerwise"},
    },
    "distributed": {"distributed": {}, "undistributed": {"distributed": False}},
    "precision": {name: {"precision": name} for name in ("bf16", "fp16", "fp32")},
    "format": {
        "reshardable": {},
        "fully": {"format": FULLY},
        "gathered": {"format": GATHERED},
        "legacy": {"format": LEGACY},
    },
    "dp": {f"dp{size}": {"dp": size} for size in (1, 2, 3)},
    "tp": {f"tp{size}": {"tp": size} for size in (1, 2)},
    "pp": {"pp1": {}, "pp2": {"pp": 2, "tied": True}},
    "experts": {"dense": {}, "moe": {"experts": True}},
    "stages": {"alike": {}, "late": {"late_experts": True}},
    "trained": {"model": {}, "experts": {"trained": "experts"}},
    "buckets": {
        "whole": {},
        "buckets": {"bucket_size": 1000},
        "overlap": {"bucket_size": 1000, "overlap": True},
    },
    "special": {"all": {}, "frozen": {"special": "frozen"}, "unused": {"special": "unused"}},
    "saving": {"sync": {}, "async": {"asynchronous": True}},
    "stops": {
        "at0": {"stops": (0,)},
        "at1": {"stops": (1,)},
        "at4": {},
        "at3and6": {"stops": (3, 6)},
    },
}

Row = tuple[str, ...]


def sweep(seed: int = 0) -> list[Scenario]:
    """Greedy: each row is the one, of a random sample, that covers the most pairs still open."""
    rng = random.Random(seed)
    candidates = list(possible_rows())
    uncovered = {pair for row in candidates for pair in pairs(row)}
    rows = []
    while uncovered:
        first, second = min(uncovered)
        holders = [row for row in candidates if first in row and second in row]
        sample = rng.sample(holders, min(len(holders), 200))
        rows.append(max(sample, key=lambda row: len(uncovered.intersection(pairs(row)))))
        uncovered -= set(pairs(rows[-1]))
    return list(map(_scenario, rows))


def pairs(row: Row) -> Iterator[tuple[str, str]]:
    return itertools.combinations(row, 2)


@functools.cache
def possible_rows() -> list[Row]:
    """Axis by axis, which is quicker: from the third on, none makes an impossible row possible."""
    first, second, *others = AXES.values()
    rows: list[Row] = list(itertools.product(first, second))
    for axis in others:
        longer = ((*row, name) for row in rows for name in axis)
        rows = [row for row in longer if _is_possible(_scenario(row))]
    return rows


def _scenario(row: Row) -> Scenario:
    choices = (axis[name] for axis, name in zip(AXES.values(), row, strict=False))
    return Scenario("-".join(row), **{k: v for choice in choices for k, v in choice.items()})


def _is_possible(s: Scenario) -> bool:
    """Leaves out what Megatron itself rules out, and what two cores cannot bear."""
    needs_distributed = s.precision_aware or s.overlap or s.format in (FULLY, GATHERED)
    return not (
        s.ranks > _MOST_RANKS
        or (needs_distributed and not s.distributed)
        or ((s.sgd or s.muon) and s.distributed)
        or (s.muon and s.precision == "fp16")
        or (s.precision_aware and s.precision == "fp32")
        or (s.asynchronous and s.format == LEGACY)
        or (s.experts and s.tp > 1)  # It needs a stand-in for Apex's or TE's norm.
        or (s.late_experts and not (s.ep > 1 and s.pp > 1))  # Else all ranks have the same groups.
        or (s.trained == "experts" and s.ep == 1)  # Else there is only one optimizer.
        or (s.special == "unused" and s.bucket_size is not None)  # Overlap awaits every gradient.
    )
