"""The configurations that the selftest runs."""

from dataclasses import dataclass, field
from typing import Literal

STEPS = 8

Adam = Literal["native", "fused", "torch"]  # The last is for a job without Megatron.

FULLY = "fully_reshardable"
GATHERED = "dp_zero_gather_scatter"
LEGACY = "legacy"
DEFAULT = "default"  # The metadata names no format.


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    hidden: int = 32
    ffn: int | None = None
    heads: int = 4
    kv_heads: int | None = None
    head_size: int | None = None
    vocabulary: int = 128
    padding: int | None = None  # The vocabulary's rows are a multiple of this on each rank.
    gated: bool = False
    qwen: bool = False  # RMSNorm, gated MLP and no biases.
    rotary: bool = False


@dataclass(frozen=True)
class Scenario:
    name: str
    adam: Adam
    format: str = "dp_reshardable"

    # The job.
    shape: Shape = field(default_factory=Shape)
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    virtual: int | None = None  # The chunks of the model on each pipeline rank.
    instances: int = 1  # Of the distributed optimizer.
    experts: bool = False  # Spread over the data-parallel ranks.
    expert_count: int | None = None  # Instead of two for each data-parallel rank.
    expert_ranks: int | None = None  # The expert-parallel size, instead of the data-parallel one.
    expert_tp: int | None = None  # Instead of `tp`.
    late_experts: bool = False  # The first half of the layers has none.
    whole_experts: bool = False  # Every rank has them all: no expert parallelism.
    trained: Literal["", "experts", "dense", "early", "late"] = ""  # The rest is frozen.
    precision: Literal["bf16", "fp16", "fp32"] = "bf16"
    tied: bool = False
    special: Literal["", "fp32", "frozen", "unused"] = ""  # What a few parameters are.
    bucket_size: int | None = None
    overlap: bool = False  # Of the weights' all-gather.
    sgd: bool = False
    muon: Literal["", "whole", "layerwise"] = ""  # "layerwise" gives each matrix one owning rank.
    distributed: bool = True
    offload: float | None = None  # The fraction that is updated on the host.
    precision_aware: bool = False
    remainders: bool = True
    decoupled_lr: bool = False
    wrapper: Literal["", "ddp", "fsdp2"] = ""  # Of a job without Megatron.

    # The saves.
    stops: tuple[int, ...] = (4,)  # The steps after which it is saved and resumed.
    asynchronous: bool = False
    shared_metadata: bool = False  # One dict serves as `metadata` and `content_metadata`.
    cached_plan: bool = False  # The same strategy has saved the weights alone before.

    # The resumes.
    detour: bool = False  # First a job with the other `whole_experts` loads it and saves it again.
    before_load: Literal["", "update", "train"] = ""  # "train" advances the scheduler too.
    is_loading: bool = True  # What the load template is built with.
    weights_only: bool = False
    configured: Literal["", "new lr", "other decay"] = ""

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def ep(self) -> int:
        return (self.expert_ranks or self.dp) if self.experts and not self.whole_experts else 1

    @property
    def sequence_parallel(self) -> bool:
        """Megatron trains experts with tensor parallelism in no other way."""
        return self.experts and self.tp > 1

    @property
    def padded_vocabulary(self) -> int:
        multiple = self.shape.padding * self.tp if self.shape.padding else 1
        return -(-self.shape.vocabulary // multiple) * multiple


def _offload(name: str, fraction: float, adam: Adam = "fused", **options: object) -> Scenario:
    fields = {"offload": fraction, "precision_aware": True, **options}
    return Scenario(name, adam, **fields)  # type: ignore[arg-type]


def _moe(name: str, adam: Adam, format: str = "dp_reshardable", **options: object) -> Scenario:
    return Scenario(name, adam, format, dp=2, experts=True, **options)  # type: ignore[arg-type]


SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("control", "fused"),
        Scenario("native", "native"),
        Scenario("native-stepped", "native", before_load="update"),
        Scenario("native-unflagged", "native", is_loading=False),
        Scenario("native-dp2", "native", dp=2),
        Scenario("native-fully-tp2", "native", FULLY, tp=2),
        Scenario("native-gathered-dp2-stepped", "native", GATHERED, dp=2, before_load="update"),
        Scenario("native-legacy", "native", LEGACY),
        _offload("native-offload", 1.0, "native"),
        _offload("native-offload-half-fully", 0.5, "native", format=FULLY),
        Scenario("shared-metadata", "fused", shared_metadata=True),
        _offload("offload", 1.0),
        _offload("offload-fully", 1.0, format=FULLY),
        _offload("offload-gathered", 1.0, format=GATHERED),
        _offload("offload-half-tp2", 0.5, tp=2),
        _offload("offload-half-fully-dp2", 0.5, format=FULLY, dp=2),
        _offload("offload-half-gathered-stepped", 0.5, format=GATHERED, before_load="update"),
        _offload("offload-half-legacy", 0.5, format=LEGACY),
        _offload("offload-zero", 0.0),
        _offload("offload-plain-gathered", 0.5, format=GATHERED, precision_aware=False),
        _offload(
            "offload-plain-weights", 1.0, precision_aware=False, weights_only=True, stops=(0,)
        ),
        _offload(
            "offload-half-tied-pp2-dp2",
            0.5,
            pp=2,
            dp=2,
            tied=True,
            precision="fp16",
            shape=Shape(vocabulary=256),
        ),
        Scenario("buckets-fully", "fused", FULLY, bucket_size=1000),
        Scenario("small-buckets-dp3", "fused", dp=3, bucket_size=1),
        Scenario("tied-pp2", "fused", pp=2, tied=True),
        Scenario("overlap-dp2", "fused", dp=2, overlap=True),
        Scenario("fp32-params", "fused", special="fp32"),
        Scenario("native-fp32-params-undistributed", "native", special="fp32", distributed=False),
        Scenario("native-default-format", "native", DEFAULT),
        Scenario("precise", "fused", precision_aware=True),
        Scenario("precise-fully", "fused", FULLY, precision_aware=True),
        Scenario("cached-plan", "fused", cached_plan=True),
        Scenario("unflagged", "fused", is_loading=False),
        Scenario("native-step-zero-legacy", "native", LEGACY, stops=(0,)),
        Scenario("native-step-zero-undistributed", "native", distributed=False, stops=(0,)),
        Scenario("sgd", "native", sgd=True, distributed=False),
        Scenario("decoupled-lr", "native", distributed=False, decoupled_lr=True),
        Scenario("new-lr", "native", distributed=False, configured="new lr"),
        Scenario("other-decay", "native", distributed=False, configured="other decay"),
        Scenario("rollback", "native", distributed=False, before_load="train"),
        _moe("late-experts", "fused", FULLY, pp=2, late_experts=True),
        _moe("native-late-experts", "native", FULLY, pp=2, late_experts=True),
        _moe("expert-size-changes", "fused", FULLY, detour=True),
        _moe("only-experts", "fused", trained="experts", precision="fp16"),
        Scenario("frozen-first-stage", "fused", FULLY, pp=2, trained="late"),
        Scenario(
            "frozen-first-stage-undistributed", "fused", pp=2, trained="late", distributed=False
        ),
    )
}

# These need no Megatron. `selftest pytorch` runs them.
PYTORCH = {
    scenario.name: scenario
    for scenario in (
        Scenario("torch-plain", "torch", "sharded"),
        Scenario("torch-ddp", "torch", "sharded", dp=2, wrapper="ddp"),
        Scenario("torch-ddp-full-scaler", "torch", "full", dp=2, wrapper="ddp", precision="fp16"),
        Scenario("torch-fsdp2", "torch", "sharded", dp=2, wrapper="fsdp2"),
        Scenario("torch-fsdp2-full", "torch", "full", dp=2, wrapper="fsdp2"),
        Scenario("torch-fsdp2-unused", "torch", "sharded", dp=2, wrapper="fsdp2", special="unused"),
        Scenario("torch-fsdp2-step-zero", "torch", "sharded", dp=2, wrapper="fsdp2", stops=(0,)),
        Scenario("torch-fsdp2-muon", "torch", "sharded", dp=2, wrapper="fsdp2", muon="whole"),
        Scenario("torch-ddp-full-muon", "torch", "full", dp=2, wrapper="ddp", muon="whole"),
    )
}

# What a plain `selftest` runs, to stay under a minute or so.
COMMON = [*list(SCENARIOS)[: list(SCENARIOS).index("offload-zero")], "buckets-fully", "unflagged"]
