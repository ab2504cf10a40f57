"""The maps that are inferred for what stock saved: they are the true ones, or there are none."""

import os
from random import Random

import pytest
import torch
from bucketed import (
    EMBEDDING,
    FC1,
    K_NORM,
    Q_NORM,
    QKV,
    Layout,
    Model,
    build,
    make_stale,
    store,
    values_of,
)
from states import BUCKET, bucket, random

from megatron_ckpt_fix.offline.masters.inference import NotInferred
from megatron_ckpt_fix.offline.masters.maps import maps_of
from megatron_ckpt_fix.offline.reader.checkpoint import Checkpoint
from megatron_ckpt_fix.offline.workers import Team
from tools.synthetic import Piece

SEEDS = int(os.environ.get("INFERENCE_SEEDS", "40"))
UNKNOWN_NORMS = (("q_layernorm", "first_norm"), ("k_layernorm", "second_norm"))


def outcome(folder, entries, maps):
    """Why there are no maps, or nothing if they are the true ones."""
    try:
        found = maps_of(Checkpoint(store(folder, entries)), Team())
    except NotInferred as refusal:
        assert "\n" not in str(refusal) and "save again" in str(refusal)
        return refusal.cause
    assert found == [m._replace(runs=[r._replace(group=None) for r in m.runs]) for m in maps]
    return ""


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (Model(), Layout(dp=3, bucket_size=100)),
        (Model(biases=True, tied=True, fused=True), Layout(tp=2, pp=2, dp=2)),
        (Model(layers=4, biases=True, dtype=torch.float16), Layout(pp=2, virtual=2)),
        (Model(experts=4, alike=("norm", "experts")), Layout(tp=2, ep=2)),
        (Model(experts=2, fused=True, alike=("norm", "experts")), Layout(pp=2, ep=2)),
        (Model(frozen=("linear_proj", "embedding"), gated=False), Layout(tp=2)),
        (Model(alike=(), dtype=torch.float32, frozen=("q_layernorm",)), Layout()),
        (Model(alike=(), backwards=True, renamed=UNKNOWN_NORMS), Layout(tp=2)),
    ],
)
def test_the_true_maps_are_found(tmp_path, model, layout):
    assert outcome(tmp_path / "c", *build(model, layout)) == ""


@pytest.mark.parametrize(
    ("model", "named", "reason"),
    [
        (Model(frozen=("q_layernorm",)), Q_NORM, "does not decide"),
        (Model(renamed=UNKNOWN_NORMS), "second_norm", "does not decide"),
        (Model(backwards=True), K_NORM, "is not where Megatron would put it"),
        (Model(frozen=("proj", ".linear_qkv.w", "mlp", "embed", "output")), K_NORM, "no two"),
    ],
)
def test_equal_weights_that_the_order_cannot_tell_apart(tmp_path, model, named, reason):
    cause = outcome(tmp_path / "c", *build(model, Layout()))
    assert named in cause and reason in cause


def test_stale_weights(tmp_path):
    model = Model()
    values = values_of(model)
    for key in values:
        make_stale(values, key)
    assert outcome(tmp_path / "c", *build(model, Layout(tp=2, dp=2), values)) == ""


def test_weights_that_were_replaced_are_named(tmp_path):
    values = values_of(Model())
    values[QKV]["weights"][1] = random(24, 8)
    assert f"probably those of {QKV}." in outcome(tmp_path / "c", *build(Model(), Layout(), values))


def test_weights_that_only_start_as_their_masters_do(tmp_path):
    """As with the interleaving of a gated MLP's halves."""
    values = values_of(Model())
    values[FC1]["weights"][0, 32:40] *= -1
    assert f"probably those of {FC1}." in outcome(tmp_path / "c", *build(Model(), Layout(), values))


def test_weights_that_differ_only_far_from_their_start(tmp_path):
    one = random(600)
    other = torch.cat([one[:-1], -one[-1:]])
    entries = {
        "a": one.bfloat16(),
        "b": other.bfloat16(),
        BUCKET + "param": bucket([one, other], 2),
    }
    (found,) = maps_of(Checkpoint(store(tmp_path / "c", entries)), Team())
    assert [(run.start, run.key) for run in found.runs] == [(0, "a"), (640, "b")]


def test_the_copy_of_a_tied_embedding_that_has_drifted_does_not_count(tmp_path):
    entries, maps = build(Model(tied=True), Layout(pp=2))
    assert [run.is_copy for m in maps for run in m.runs if run.key == EMBEDDING] == [False, True]
    (key,) = (key for key in entries if "idx_1.gbuf" in key and key.endswith(".param"))
    entries[key].pieces[0].data.mul_(1.01)
    assert outcome(tmp_path / "c", entries, maps) == ""


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_remainders_say_nothing(tmp_path, dtype):
    entries, maps = build(Model(), Layout(), filler=0.0)
    for key in (key for key in entries if key.endswith(".param")):
        entries[key].pieces[:] = (
            Piece(at, data.view(torch.int16)[::2].to(dtype, copy=True), rank)
            for at, data, rank in entries[key].pieces
        )
    assert "store_param_remainders" in outcome(tmp_path / "c", entries, maps)


@pytest.mark.parametrize(("gone", "words"), [(".param", "are missing"), (".weight", "not in it")])
def test_without_masters_or_without_weights(tmp_path, gone, words):
    entries, maps = build(Model(renamed=(("layer_norm_", "norm."),)), Layout())
    entries = {key: value for key, value in entries.items() if not key.endswith(gone)}
    assert words in outcome(tmp_path / "c", entries, maps)


def drawn(seed):
    """A model that is full of equal tensors, on some layout, with something out of the ordinary."""
    draw = Random(seed)

    def some(*words, chance):
        return tuple(word for word in words if draw.random() < chance)

    pp, virtual = draw.choice([(1, 1), (1, 1), (2, 1), (2, 2)])
    parts = "q_layernorm", "k_layernorm", "qkv.layer_norm", "fc1.layer_norm", "final", "bias"
    model = Model(
        pp * virtual * draw.choice([1, 1, 2]),
        draw.choice([0, 0, 2, 4]),
        *(draw.random() < 0.5 for _ in range(4)),
        alike=some("norm", "bias", "experts", chance=0.8),
        frozen=some(*parts, "linear_proj", "fc2", "embedding", "experts", chance=0.06),
        renamed=some(*UNKNOWN_NORMS, ("mlp.", "ffn."), ("decoder", "trunk"), chance=0.06),
        backwards=draw.random() < 0.1,
    )
    ep = draw.choice([1, 2]) if model.experts else 1
    layout = Layout(
        draw.choice([1, 2]), pp, ep, draw.randint(1, 4), virtual, 10 ** draw.randint(1, 4)
    )
    values = values_of(model)
    for key in some(*values, chance=draw.choice([0, 0, 0.1, 1])):
        if "param" in values[key]:
            make_stale(values, key)
    return build(model, layout, values, draw.choice([0.0, 1.0, float("nan")]))


@pytest.mark.parametrize("seeds", [range(4), range(4, SEEDS)], ids=["few", "many"])
@pytest.mark.sample(seeds=[range(4)])
def test_a_wrong_map_is_never_given(tmp_path, seeds):
    """INFERENCE_SEEDS=2000 runs it for longer."""
    causes = [outcome(tmp_path / str(seed), *drawn(seed)) for seed in seeds]
    assert causes.count("") > len(causes) / 3  # So refusing all of them does not pass.
