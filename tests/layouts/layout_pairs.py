"""Pairs of parallel layouts for one model: some named, and any number drawn from seeds."""

import dataclasses
import itertools
import random
from dataclasses import dataclass, field

from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

MOST_RANKS = 4
STRICTNESS = [
    "assume_ok_unexpected",
    "ignore_all",
    *map("_".join, itertools.product(["log", "raise", "return"], ["unexpected", "all"])),
]

# With four layers and four experts, every size up to `MOST_RANKS` divides the model.
PLAIN = Shape(layers=4)
GATED = Shape(layers=4, gated=True, heads=8, kv_heads=4)  # With grouped-query attention.
QWEN = Shape(layers=4, qwen=True, heads=8, kv_heads=4)
PADDED = Shape(layers=4, vocabulary=100, padding=8)  # To 104, 112 and 128 rows, by TP.
MOE = {"experts": True, "expert_count": 4}
LATE = MOE | {"late_experts": True}

FP16 = {"precision": "fp16"}
NATIVE = {"adam": "native"}
REMAINDERS = {"precision_aware": True}
PRECISE = {"precision_aware": True, "remainders": False}
OFFLOAD = {"precision_aware": True, "offload": 1.0}
HALF_OFFLOAD = {"precision_aware": True, "offload": 0.5}


@dataclass(frozen=True)
class Pair:
    """The dicts hold fields of a `Scenario`. `common` has those of the model and its optimizer."""

    first: dict
    second: dict
    common: dict = field(default_factory=dict)
    strict: str = "assume_ok_unexpected"
    fully_parallel: bool = False  # Megatron's wrappers, around the saves and the loads.
    round_trip: bool = True
    overflows: bool = False  # In fp16, it trains until an update has been skipped before it saves.

    def scenarios(self):
        common = {"adam": "fused", "shape": PLAIN, "expert_ranks": 1} | self.common
        return [Scenario("pair", **common | layout) for layout in (self.first, self.second)]


def _ep(size, **layout):
    return {"expert_ranks": size, **layout}


NAMED = {
    "tp": Pair({"tp": 2}, {}, {"shape": GATED}),
    "tp-grows": Pair({"dp": 3}, {"tp": 4}, {"shape": QWEN} | NATIVE, "raise_all"),
    "pp-tied": Pair({"pp": 2}, {"dp": 2}, {"tied": True}, "return_all", fully_parallel=True),
    "pp-grows": Pair({}, {"pp": 4}, {"tied": True, "decoupled_lr": True} | NATIVE, "log_all"),
    "virtual": Pair({"pp": 2, "virtual": 2}, {"pp": 2}, REMAINDERS, "raise_unexpected"),
    "buckets": Pair({"bucket_size": 1000}, {"bucket_size": 5000}, {"special": "fp32"}),
    "overlap": Pair({"dp": 2, "overlap": True, "bucket_size": 1000}, {"tp": 2}, {}, "ignore_all"),
    "instances": Pair({"dp": 4, "instances": 2}, {"tp": 2}, {}, fully_parallel=True),
    "instances-grow": Pair({"tp": 2}, {"dp": 2, "cp": 2, "instances": 2}, NATIVE),
    "ep": Pair(_ep(2, dp=2), _ep(4, dp=4), MOE | {"shape": GATED}, "log_unexpected"),
    "ep-ends": Pair(_ep(2, dp=2), {}, MOE | FP16, "raise_all"),
    "ep-begins": Pair({}, _ep(2, dp=2), MOE | NATIVE | {"decoupled_lr": True}, "return_all"),
    "ep-begins-fp16": Pair({}, _ep(2, dp=2), MOE | FP16, overflows=True),
    "expert-tp": Pair(_ep(2, tp=2, expert_tp=1), {"tp": 2}, MOE | {"shape": GATED} | PRECISE),
    "ep-and-expert-tp": Pair(_ep(2, dp=4, expert_tp=2), _ep(2, dp=2, tp=2), MOE | {"shape": QWEN}),
    "late-experts": Pair(_ep(2, dp=2, pp=2), {"pp": 2, "virtual": 2}, LATE, "return_unexpected"),
    "late-experts-native": Pair({}, _ep(2, dp=2, pp=2), LATE | NATIVE),
    "only-experts": Pair(_ep(2, dp=2), {"pp": 2}, MOE | {"trained": "experts"}),
    "frozen": Pair({"tp": 2}, {"pp": 2}, {"special": "frozen", "precision": "fp32"}),
    "frozen-stage": Pair({"pp": 2}, {"tp": 2}, {"trained": "late"} | FP16, overflows=True),
    "frozen-stage-native": Pair({}, {"pp": 2}, {"trained": "early"} | NATIVE),
    "offload": Pair({"tp": 2}, {"pp": 2}, {"shape": GATED, "tied": True} | OFFLOAD),
    "half-offload": Pair({"pp": 2}, {"dp": 2}, HALF_OFFLOAD),
    "half-offload-native": Pair({}, _ep(2, dp=2), MOE | HALF_OFFLOAD | NATIVE),
    "vocabulary-grows": Pair({}, {"tp": 2}, {"shape": PADDED} | REMAINDERS),
    "vocabulary-shrinks": Pair({"tp": 2}, {"pp": 2}, {"shape": PADDED, "tied": True}),
    "asynchronous": Pair({"dp": 2}, {"tp": 2}, {"asynchronous": True}, fully_parallel=True),
}
# The first layout has two values where the second has room for one, in any format.
LOSSY = {
    "two-loss-scales": Pair(_ep(2, dp=2), {}, MOE | FP16, round_trip=False, overflows=True),
    "two-embeddings": Pair({"pp": 2}, {}, HALF_OFFLOAD | {"tied": True}, round_trip=False),
}


def pair_of(name):
    """Takes a key of `NAMED` or `LOSSY`, or a seed."""
    return (NAMED | LOSSY).get(name) or _drawn(random.Random(name))


def _drawn(rng):
    shape = rng.choice([PLAIN, GATED, QWEN])
    if rng.random() < 0.3:
        shape = dataclasses.replace(shape, vocabulary=PADDED.vocabulary, padding=PADDED.padding)
    common = {
        "shape": shape,
        "tied": rng.random() < 0.5,
        "decoupled_lr": rng.random() < 0.3,
        "asynchronous": rng.random() < 0.2,
        "special": rng.choice(["", "", "frozen", "fp32"]),
        **rng.choice([{}, {}, MOE, LATE]),
        **rng.choice([{}, NATIVE, NATIVE, REMAINDERS, PRECISE, OFFLOAD, HALF_OFFLOAD]),
    }
    is_aware, has_experts = "precision_aware" in common, "experts" in common
    common["precision"] = rng.choice(["bf16", "bf16", "fp16", *["fp32"] * (not is_aware)])
    if rng.random() < 0.3:
        common["trained"] = rng.choice(["early", "late", *["experts", "dense"] * has_experts])
    first = second = _layout(rng, has_experts)
    while second == first:
        second = _layout(rng, has_experts)
    pair = Pair(first, second, common, rng.choice(STRICTNESS), *rng.choices([False, True], k=2))
    # Both of these keep it out of the cases in `LOSSY`.
    if common.get("offload") == 0.5 and max(first["pp"], second["pp"]) > 1:
        common["tied"] = False
    joins_optimizers = has_experts and first["expert_ranks"] > second["expert_ranks"] == 1
    overflows = common["precision"] == "fp16" and not joins_optimizers
    return dataclasses.replace(pair, overflows=overflows)


def _layout(rng, has_experts):
    choices = {"tp": [1, 2, 4], "pp": [1, 2, 4], "dp": [1, 2, 3, 4], "cp": [1, 1, 1, 2]}
    if has_experts:
        choices |= {"expert_ranks": [1, 2, 4], "expert_tp": [1, 2]}
    choices |= {"virtual": [None, 2], "instances": [1, 2], "bucket_size": [None, 1000, 5000]}
    while True:
        layout = {name: rng.choice(values) for name, values in choices.items()}
        if _is_possible(Scenario("", "fused", experts=has_experts, **layout)):
            return layout


def _is_possible(s):
    expert_tp = s.expert_tp or s.tp
    return (
        s.ranks <= MOST_RANKS
        and (s.pp == 2 or not s.virtual)
        and s.dp * s.cp % s.instances == 0
        and s.tp * s.dp * s.cp % (s.ep * expert_tp * s.instances) == 0
        # Else a rank may hold only the gap between two of these tiny parameters, and cannot save.
        and (s.dp * s.cp < 4 * s.instances or not s.bucket_size)
        # Else 0.16.1 averages the gradients of different parts of an expert.
        and (s.ep > 1 or expert_tp == s.tp)
    )
