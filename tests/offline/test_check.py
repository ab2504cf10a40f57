"""`check`: each kind of finding, and what must not be one."""

import argparse
import hashlib
import json
import math
import shutil

import pytest
import torch
from commands import findings, report, run
from hypothesis import given, settings
from hypothesis import strategies as st
from states import BUCKET, MASTER, MEAN, SQUARE, bucket, common, flip, random, save, seal, tensors
from support import TESTS, snapshot

from tools.synthetic import Piece, Sharded, cut, write

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_healthy_checkpoint(tmp_path, dtype):
    folder = seal(save(tmp_path / "c", tensors(dtype)))
    before = snapshot(folder)
    status, out, _ = run("check", folder)
    assert (status, out.count("\n")) == (0, 1) and "no findings" in out
    assert snapshot(folder) == before


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("name", ["__1_0.distcp", "common.pt", ".metadata", "metadata.json"])
@pytest.mark.parametrize("harm", ["removed", "truncated", "zeroed"])
def test_a_damaged_file_is_named(tmp_path, name, harm, sealed):
    folder = seal(save(tmp_path / "c")) if sealed else save(tmp_path / "c")
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if harm != "removed":
        (folder / name).write_bytes(content[:-9] if harm == "truncated" else bytes(len(content)))
    assert name in findings(folder)["damaged"]
    if (name, harm) != ("__1_0.distcp", "zeroed"):
        assert name in findings(folder, "--quick")["damaged"]


def test_every_damaged_file_is_listed_and_nothing_follows_from_its_values(tmp_path):
    folder = save(tmp_path / "c")
    for shard in folder.glob("*.distcp"):
        flip(shard, 3001)
    found = report("check", folder)["findings"]
    assert [(each["kind"], "CRC-32" in each["problem"]) for each in found] == [
        ("damaged", True)
    ] * 2
    assert findings(folder, "--quick") == {}


def test_a_shard_of_another_save_needs_the_sidecar(tmp_path):
    other = save(tmp_path / "other", {"w": random(8, seed=1)})
    folder = seal(save(tmp_path / "c", {"w": random(8)}, {}))
    shutil.copy(other / "__1_0.distcp", folder)
    assert "from another save" in findings(folder)["damaged"]
    (folder / "ckpt_fix.json").unlink()
    assert "ckpt_fix.json is missing" in report("check", folder)["notes"][0]


def test_the_manifest_covers_files_without_a_crc(tmp_path):
    folder = save(tmp_path / "c")
    (folder / "notes").write_text("a")
    listed = {"notes": hashlib.sha256(b"a").hexdigest()}
    (folder / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": listed}))
    assert findings(folder) == {}
    (folder / "notes").write_text("b")
    assert findings(folder)["manifest-mismatch"].endswith("notes")
    assert findings(folder, "--quick") == {}
    (folder / "notes").unlink()
    assert "manifest-mismatch" in findings(folder, "--quick")


def test_a_tensor_that_is_stored_in_part(tmp_path):
    folder = save(tmp_path / "c", {"w": Sharded((8,), [Piece((0,), random(4))])}, {})
    assert list(findings(folder, "--quick")) == ["incomplete-tensor"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_bit_pattern_is_judged_as_torch_judges_it(tmp_path, dtype):
    dtype = getattr(torch, dtype)
    top = torch.arange(256 ** min(dtype.itemsize, 2))
    raw = torch.stack(
        [top * 0] * (dtype.itemsize - 2) + [top % 256, top // 256][: dtype.itemsize], 1
    )
    values = raw.to(torch.uint8).flatten().view(dtype)
    finite = values.double().isfinite()
    found = findings(write(tmp_path / "c", {SQUARE: values}))
    assert f"infinity, {int((~finite).sum()):,} in all" in found["not-finite"]
    negative = int((finite & (values.double() < 0)).sum())
    assert f"values, {negative:,} in all" in found["negative-second-moment"]
    assert (
        findings(write(tmp_path / "finite", {MEAN: raw[finite].byte().flatten().view(dtype)})) == {}
    )


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("key", ["w", MASTER, MEAN, SQUARE])
def test_one_bad_value_in_the_last_block(tmp_path, key, value):
    state = tensors(shape=(600, 500))
    state[key][-1, -1] = value
    expected = {"not-finite": f"These tensors hold NaN or infinity, 1 in all: {key}"}
    assert findings(save(tmp_path / "c", state)) == expected


def test_only_the_tensor_counts_and_not_the_rest_of_its_storage(tmp_path):
    whole = random(20, 30)
    whole[:, 1::2] = math.nan
    assert findings(write(tmp_path / "even", {"w": whole[2:, ::2].T})) == {}
    assert "270 in all" in findings(write(tmp_path / "odd", {"w": whole[2:, 1::2].T}))["not-finite"]


def test_the_gathered_format_is_tested_too(tmp_path):
    state = {0: {"bf16": {"param": torch.tensor([math.nan]), "exp_avg_sq": -torch.ones(3)}}}
    entries = {"optimizer.distributed.dp_group_idx_0.param_state/shard_0_1": state}
    assert list(findings(write(tmp_path / "c", entries))) == [
        "not-finite",
        "negative-second-moment",
    ]


@pytest.mark.parametrize(
    ("steps", "iteration", "expected"),
    [
        ((1000, 1000.0), 1000, []),
        ((990,), 1000, []),
        ((0,), 0, []),
        ((1000, 999), 1000, ["steps-disagree"]),
        ((torch.tensor(120.0),), 8, ["step-far-from-iteration"]),
        ((500,), 1000, ["step-far-from-iteration"]),
    ],
)
def test_steps(tmp_path, steps, iteration, expected):
    folder = save(tmp_path / "c", shared=common(steps, iteration))
    assert list(findings(folder)) == list(findings(folder, "--quick")) == expected


def test_steps_that_may_lag(tmp_path):
    shared = common((3, 0), 20)
    shared["optimizer"]["optimizer"]["param_groups"][1]["params"] = []
    shared["optimizer"]["grad_scaler"] = {"scale": torch.ones(1)}
    assert findings(save(tmp_path / "c", shared=shared)) == {}


def test_the_folders_name_gives_the_iteration_where_nothing_else_does(tmp_path):
    folder = save(tmp_path / "iter_0000007", shared=common(iteration=None))
    assert findings(folder)["step-far-from-iteration"].endswith("100 at iteration 7")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_one_weight_that_is_one_unit_off(tmp_path, dtype):
    state = tensors(dtype)
    state["w"].view(torch.int16)[50, 6] += 1  # Away from zero.
    state[MEAN] = state[MASTER]
    assert findings(save(tmp_path / "c", state))["stale-weights"].startswith("1 weights")


def test_a_tie_may_round_either_way(tmp_path):
    master = torch.tensor([0x3F808000, 0x3F808000], dtype=torch.int32).view(torch.float32)
    weights = torch.tensor([0x3F80, 0x3F81], dtype=torch.int16).view(torch.bfloat16)
    assert findings(save(tmp_path / "c", {"w": weights, MASTER: master}, {})) == {}


@pytest.mark.parametrize(
    ("format", "kind"),
    [("fully_reshardable", "shifted-optimizer-state"), (None, "masters-disagree")],
)
def test_masters_from_elsewhere(tmp_path, format, kind):
    state = tensors()
    state[MASTER] = state[MASTER].flatten().roll(64).reshape(96, 64)
    assert list(findings(save(tmp_path / "c", state, common(format=format)))) == [kind]


@pytest.mark.parametrize("scale", [1e-4, 2.0**-12 * 2 ** (torch.arange(128) % 4)])
def test_fp8_weights_are_not_taken_for_stale(tmp_path, scale):
    state = tensors(shape=(128, 128))
    quantised = (state[MASTER] / scale / 4).to(torch.float8_e4m3fn)
    state["w"] = (quantised.float() * scale * 4).bfloat16()
    found = report("check", save(tmp_path / "c", state))
    assert found["findings"] == [] and "look quantised" in found["notes"][0]


@pytest.mark.parametrize(
    "setting",
    [
        {"fp8_param_gather": True},
        {"fp4_param_gather": True},
        {"main_params_dtype": torch.half},
        {"moe_mlp_glu_interleave_size": 32},
    ],
)
def test_settings_under_which_masters_need_not_round(tmp_path, setting):
    state = tensors()
    state["w"] *= 1.02
    found = report("check", save(tmp_path / "c", state, common(**setting)))
    assert found["findings"] == [] and "were not compared" in found["notes"][0]


@settings(max_examples=15)
@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=6), ranks=st.integers(1, 4))
@pytest.mark.full("it runs `check` many times")
def test_garbage_in_the_padding_is_no_finding_and_a_nan_beside_it_is(
    tmp_path_factory, sizes, ranks
):
    params = [random(size, seed=n) for n, size in enumerate(sizes)]
    state = {f"w{n}": param.bfloat16() for n, param in enumerate(params)}
    state[BUCKET + "param"] = bucket(params, ranks, math.nan)
    state[BUCKET + "exp_avg_sq"] = bucket([param**2 for param in params], ranks, -1.0)
    folder = tmp_path_factory.mktemp("buckets")
    found = report("check", write(folder / "healthy", state))
    assert (found["findings"], found["notes"]) == ([], [])
    ends = [torch.cat([param[1:], torch.tensor([math.nan])]) for param in params]
    state[BUCKET + "exp_avg"] = bucket(ends, ranks)
    assert f"{len(sizes)} in all" in findings(write(folder / "diverged", state))["not-finite"]


@pytest.mark.parametrize("key", ["w", "mlp.experts.w"])
def test_a_buckets_masters_that_are_not_the_weights(tmp_path, key):
    state = {key: random(512).bfloat16(), BUCKET + "param": bucket([random(512, seed=1)], 2)}
    shared = {"args": argparse.Namespace(moe_grouped_gemm=False)}
    assert list(findings(write(tmp_path / "c", state, shared))) == ["masters-disagree"]


def test_masters_that_are_zeros_are_remainders_only_before_the_first_update(tmp_path):
    state = tensors() | {MASTER: torch.zeros(96, 64)}
    assert findings(save(tmp_path / "first", state, common((0,), 0))) == {}
    assert list(findings(save(tmp_path / "later", state))) == ["shifted-optimizer-state"]


def test_optimizer_state_that_is_missing(tmp_path):
    for number, gone in enumerate([{SQUARE}, {MASTER, MEAN, SQUARE}]):
        state = {key: value for key, value in tensors().items() if key not in gone}
        assert list(findings(save(tmp_path / str(number), state))) == ["optimizer-state-missing"]
    found = report("check", write(tmp_path / "weights", {"w": random(4)}))
    assert found["findings"] == [] and "--no-load-optim" in found["notes"][0]


@pytest.mark.parametrize("name", ["run_config.yaml", "train_state.pt"])
def test_bridge_needs_its_own_two_files(tmp_path, name):
    shared = {"checkpoint_version": 3.0, "iteration": 100}
    folder = save(tmp_path / "iter_0000007", shared=shared)
    (folder / "run_config.yaml").write_text("model: null")
    torch.save({"step": torch.tensor(100)}, folder / "train_state.pt")
    found = report("check", folder)
    assert (
        found["findings"] == [] and "name says 7, but it holds iteration 100" in found["notes"][0]
    )
    (folder / name).write_text("")
    assert name in findings(folder, "--quick")["damaged"]
    (folder / name).unlink()
    assert findings(folder, "--quick")["damaged"].endswith(f"{name} is missing")


def test_frozen_weights_and_masters_without_a_weight_are_no_finding(tmp_path):
    state = {"frozen": random(64).bfloat16(), BUCKET + "param": bucket([random(512, seed=1)], 1)}
    found = report("check", write(tmp_path / "c", state))
    assert found["findings"] == [] and "No weight was found for 512" in found["notes"][0]


def test_flattened_masters(tmp_path):
    """As 0.15.3 stores `fully_sharded_model_space`, for two tensor-parallel ranks."""
    master = random(8, 6)
    state = {"w": cut(master.bfloat16(), [4]), MASTER: cut(master.reshape(2, 1, 24), [1], [], [10])}
    assert report("check", write(tmp_path / "healthy", state))["notes"] == []
    state["w"].pieces[1].data.view(torch.int16)[3, 0] += 1
    assert findings(write(tmp_path / "changed", state))["masters-disagree"].startswith("1 weights")


def test_leftovers(tmp_path):
    folder = save(tmp_path / "c", **{"common_state/shard_0_1": common()})
    (folder / "__7_0.distcp").write_text("old")
    found = report("check", folder, "--quick")
    assert [each["kind"] for each in found["findings"]] == ["leftover-common-state"]
    assert "__7_0.distcp" in found["notes"][0]


class Custom:
    pass


def test_a_class_that_a_load_would_refuse_is_noted(tmp_path, monkeypatch):
    folder = save(tmp_path / "c", extra=Custom())
    assert report("check", folder)["notes"][0].endswith("test_check.Custom.")
    monkeypatch.setenv("MEGATRON_CKPT_FIX_ALLOW", "test_check.Custom")
    assert report("check", folder)["notes"] == []


def test_the_stored_samples():
    assert findings(TESTS / "samples/sidecar-v1") == {}
    before = snapshot(TESTS / "samples/interrupted-v1")
    assert list(findings(TESTS / "samples/interrupted-v1")) == ["interrupted"]
    assert snapshot(TESTS / "samples/interrupted-v1") == before
