"""`diff` on optimizer state that is laid out differently, or stored in two formats."""

import shlex

import pytest
import torch
from bucketed import (
    FC1,
    Q_NORM,
    QKV,
    Layout,
    Model,
    build,
    groups,
    store,
    store_by_name,
    unplace,
    values_of,
)
from commands import differences, report
from support import TESTS

MODEL = Model(layers=4, experts=2, tied=True)
FIRST = Layout(tp=2, ep=2, dp=3)
SECOND = Layout(pp=2, virtual=2, dp=2, bucket_size=500)
EXPERTS = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
OTHERS = {
    "same layout": lambda folder, values: store(folder, *build(MODEL, FIRST, values, 1.0)),
    "other layout": lambda folder, values: store(folder, *build(MODEL, SECOND, values)),
    "stock's": lambda folder, values: store(folder, build(MODEL, SECOND, values)[0]),
    "other format": store_by_name,
}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return store(tmp_path_factory.mktemp("first") / "c", *build(MODEL, FIRST))


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.sample(other=["stock's", "other format"])
def test_each_element_that_differs_is_found_under_its_model_tensor(first, tmp_path, other):
    values = values_of(MODEL)
    found = report("diff", first, OTHERS[other](tmp_path / "equal", values))
    total = sum(tensor.numel() for states in values.values() for tensor in states.values())
    assert found["status"] == 0
    assert found["elements"] > total if other == "same layout" else found["elements"] == total
    values[EXPERTS]["exp_avg"][3, 1, 39:42, 7] += 1
    values[QKV]["exp_avg_sq"][0, 0, 0] += 1
    found = differences(OTHERS[other](tmp_path / "changed", values), first)
    assert {key: each["elements"]["differing"] for key, each in found.items()} == {
        f"optimizer.state.exp_avg.{EXPERTS}": 3,
        f"optimizer.state.exp_avg_sq.{QKV}": 1,
    }


def test_on_one_layout_the_copies_of_a_replicated_parameter_count_too(first, tmp_path):
    entries, maps = build(MODEL, FIRST)
    run = next(run for run in maps[1].runs if run.key == Q_NORM and run.is_copy)
    (key,) = (key for key in entries if key.startswith(maps[1].shard) and key.endswith(".exp_avg"))
    next(piece for piece in entries[key].pieces if piece.offsets == (run.start,)).data[0] += 1
    found = differences(first, store(tmp_path / "c", entries, maps))
    assert list(found) == [f"optimizer.state.exp_avg.{Q_NORM}"]


def test_buckets_of_equal_sizes_may_hold_other_parameters(tmp_path):
    a, b = (store(tmp_path / str(f), *build(Model(fused=f), Layout())) for f in (False, True))
    assert differences(a, b) == {}


@pytest.mark.full("a rare case")
def test_without_maps_the_weights_show_that_equal_buckets_are_of_another_layout(tmp_path):
    model = Model(experts=2, frozen=("attention", "norm", "router", "embedding", "output"))
    sides = []
    for layout in (Layout(ep=2), Layout(tp=2)):  # Each shard has half of the experts' elements.
        entries = {k.removeprefix("chained_1."): v for k, v in build(model, layout)[0].items()}
        sides.append(store(tmp_path / str(layout.tp), entries))
    assert differences(*sides) == {}


@pytest.mark.full("a rare case")
def test_settings_that_are_tensors_are_not_taken_for_equal(first, tmp_path):
    odd = [group | {"betas": torch.tensor([0.9, 0.95])} for group in groups()]
    found = report("diff", first, store_by_name(tmp_path / "c", values_of(MODEL), odd))
    assert found["status"] == 2 and "hold tensors" in found["not_compared"][0]


def test_a_parameter_that_only_one_has_trained(first, tmp_path):
    values = values_of(MODEL)
    values[QKV] = {"weights": values[QKV]["weights"]}
    found = differences(first, OTHERS["other layout"](tmp_path / "c", values))
    assert [each["b"] for key, each in found.items() if key.endswith(QKV)] == [None] * 3


def test_steps_and_settings_are_compared_by_the_kind_of_group(first, tmp_path):
    decayed, others = groups()
    experts = decayed | {"is_expert_parallel": True, "step": 100.0}
    assert (
        differences(
            first, store_by_name(tmp_path / "a", values_of(MODEL), [others, experts, decayed])
        )
        == {}
    )
    changed = [decayed | {"lr": 1.1e-4}, others, experts | {"step": 99, "lr": 1.1e-4}]
    folder = store_by_name(tmp_path / "b", values_of(MODEL), changed)
    assert {key: (each["a"], each["b"]) for key, each in differences(first, folder).items()} == {
        "optimizer.param_groups(wd_mult=1).lr": ("0.0001", "0.00011"),
        "optimizer.param_groups(wd_mult=1).step": ("100", "100, 99"),
    }
    assert differences(first, folder, "--rtol", "0.1", "--ignore", "*.step") == {}


def test_the_loss_scale_and_the_group_of_each_tensor(first, tmp_path):
    entries, maps = build(MODEL, SECOND)
    entries[f"{maps[0].shard}.grad_scaler/shard_0_1"] = {"scale": torch.tensor([8.0])}
    for shard in maps:
        shard.runs[:] = (run._replace(group=0) if run.key == Q_NORM else run for run in shard.runs)
    found = differences(first, store(tmp_path / "c", entries, maps))
    assert {key: (each["a"], each["b"]) for key, each in found.items()} == {
        "optimizer.grad_scaler.scale": (None, "8.0"),
        f"optimizer.group_of.{Q_NORM}": ("wd_mult=0", "wd_mult=1"),
    }


def test_remainders_equal_the_floats_that_megatron_gathers_them_into(tmp_path):
    values = values_of(Model())
    for states in values.values():
        states["param"] = (states["exp_avg"] * 1000).short().float()
    entries, maps = build(Model(), Layout(tp=2), values, 0.0)
    for key in (key for key in entries if key.endswith(".param")):
        entries[key].pieces[:] = (p._replace(data=p.data.short()) for p in entries[key].pieces)
    values[QKV]["param"][1, 2, 3] += 1
    found = differences(store(tmp_path / "a", entries, maps), store_by_name(tmp_path / "b", values))
    assert [(k, v["elements"]["differing"]) for k, v in found.items()] == [
        (f"optimizer.state.param.{QKV}", 1)
    ]


def test_the_flattened_format_of_older_releases():
    saved, real = (TESTS / "samples/model-space-0.15.3" / name for name in ("saved", "real"))
    found = report("diff", saved, real)
    assert (found["differences"], found["not_compared"]) == ([], [])
    assert "fully_sharded_model_space in A" in found["notes"][0]
    assert "convert" in report("inspect", saved)["notes"][0]


@pytest.mark.parametrize(
    ("model", "change", "words"),
    [
        (Model(), lambda shard: unplace(shard, FC1), f"state of {FC1} belongs"),
        (Model(), lambda shard: shard._replace(interleaved={FC1: 4}), "GLU-interleaved"),
        (Model(frozen=("q_layernorm",)), None, "none can be inferred: the master weights of"),
    ],
)
@pytest.mark.sample(change=[None])
def test_what_cannot_be_compared_is_named_with_a_way_to_leave_it_out(
    tmp_path, model, change, words
):
    sides = []
    for layout in (Layout(), Layout(tp=2)):
        entries, maps = build(model, layout)
        sides.append(store(tmp_path / str(layout.tp), entries, change and list(map(change, maps))))
    found = report("diff", *sides)
    (reason,) = found["not_compared"]
    assert (found["status"], found["differences"]) == (2, []) and words in reason
    assert report("diff", *sides, *shlex.split(reason.partition(", add ")[2]))["status"] == 0
