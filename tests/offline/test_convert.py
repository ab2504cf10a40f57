"""What `convert` makes of each kind of made-up checkpoint, and which it refuses."""

import argparse
import collections
import enum
import io
import pickle

import numpy
import pytest
import torch
from commands import findings, report, run
from convertible import (
    GROUP,
    STATES,
    bucket_common,
    converted,
    in_buckets,
    mapped,
    read_by_torch,
    refused,
    same,
    shard_name,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from states import MASTER, MEAN, common, flip, random, save, tensors
from support import snapshot
from torch.distributed.checkpoint import FileSystemReader

from megatron_ckpt_fix.offline.convert import shards
from megatron_ckpt_fix.runtime.disk import guard_record, sidecar, zip_writer
from megatron_ckpt_fix.runtime.disk.boxes import Box
from megatron_ckpt_fix.runtime.disk.layout_map import Unplaced
from megatron_ckpt_fix.runtime.paths import COMMON_KEY, TRACKER
from tools.synthetic import cut, write


class Colour(enum.Enum):
    RED = 1


def common_of(folder):
    return torch.load(folder / "common.pt", weights_only=False)


def test_buckets_become_model_tensors_and_the_input_stays(tmp_path):
    source = mapped(tmp_path / "c")
    before = snapshot(source)
    status, text, _ = run("convert", source, tmp_path / "out")
    assert status == 0 and "from dp_reshardable to fully_reshardable" in text
    assert same(read_by_torch(tmp_path / "out"), tensors())
    assert common_of(tmp_path / "out") == {
        "iteration": 100,
        "optimizer": {
            "param_state_sharding_type": "fully_reshardable",
            "optimizer": {"param_groups": [GROUP]},
        },
        "content_metadata": {"distrib_optim_sharding_type": "fully_reshardable"},
    }
    assert snapshot(source) == before and sorted(p.name for p in tmp_path.iterdir()) == ["c", "out"]
    assert sidecar.current(tmp_path / "out") and not list((tmp_path / "out").glob("ckpt_map*"))


@settings(max_examples=5)
@given(st.integers(1, 95), st.integers(1, 63), st.sets(st.integers(1, 3000), max_size=4))
def test_any_cut_into_shards_and_chunks(tmp_path_factory, rows, columns, edges):
    boxes = (
        Box((0, 0), (rows, columns)),
        Box((0, columns), (rows, 64 - columns)),
        Box((rows, 0), (96 - rows, 64)),
    )
    entries, maps = in_buckets(tensors(), boxes, edges=sorted(edges))
    source = mapped(tmp_path_factory.mktemp("cuts") / "c", entries, maps)
    assert same(read_by_torch(converted(source)), tensors())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moments_of_16_bits_are_widened_as_megatron_does(tmp_path, dtype):
    state = tensors()
    state[MEAN] = state[MEAN].to(dtype)
    found = read_by_torch(converted(mapped(tmp_path / "c", *in_buckets(state))))
    assert same(found, state | {MEAN: state[MEAN].float()})


@pytest.mark.parametrize("is_wide", [False, True], ids=["zip", "zip64"])
def test_every_kind_of_tensor_is_carried_over(tmp_path, monkeypatch, is_wide):
    monkeypatch.setattr(zip_writer, "_WIDE", 100 if is_wide else zip_writer._WIDE)
    monkeypatch.setattr(shards, "_SMALLEST_FILE", 1)
    kinds = torch.float64, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex128
    state = {str(kind): (50 * random(5, 7)).abs().to(kind) for kind in kinds}
    state |= {"scalar": torch.tensor(3), "empty": torch.ones(0, 4), "turned": random(6, 9).T}
    state["view"] = random(100)[10:90:2]
    output = converted(write(tmp_path / "c", state))
    assert same(read_by_torch(output), state) and len(list(output.glob("*.distcp"))) > 1


@pytest.mark.parametrize("is_listed", [False, True], ids=["common.pt", "in the index"])
def test_the_rest_of_the_common_state_is_the_same_objects(tmp_path, is_listed):
    shared = [1.5, None, "é\ud800", b"\xff", 2**70, -1, (), {1, 2}, float("inf")]
    shared.append(shared)
    others = {
        "args": argparse.Namespace(kind=Colour.RED, dtype=torch.bfloat16, size=torch.Size([2])),
        "ordered": collections.OrderedDict(a=numpy.arange(3), b=collections.deque([1])),
        "twice": [shared, shared],
        "tensors": [(whole := torch.arange(6.0))[2:], whole, torch.tensor(1)],
        "many": {str(n): [n] for n in range(300)},
    }
    entries, maps = in_buckets(tensors())
    for number in range(2):
        entries[f"{shard_name(number)}.grad_scaler/shard_0_1"] = {"scale": torch.tensor([512.0])}
    listed = {COMMON_KEY: bucket_common(**others)} if is_listed else {}
    source = mapped(tmp_path / "c", entries | listed, maps, bucket_common(**others))
    output = converted(source)
    if is_listed:
        place = next(
            place
            for key, place in FileSystemReader(output).read_metadata().storage_data.items()
            if key.fqn == COMMON_KEY
        )
        content = (output / place.relative_path).read_bytes()[place.offset :][: place.length]
        (found,) = torch.load(io.BytesIO(content), weights_only=False)
    else:
        found = common_of(output)
    assert (output / "common.pt").exists() != is_listed
    assert repr({key: found[key] for key in others}) == repr(others)
    assert found["twice"][0] is found["twice"][1] is found["twice"][0][-1]
    assert found["tensors"][0].data_ptr() == found["tensors"][1][2:].data_ptr()
    assert found["optimizer"]["grad_scaler"]["scale"].tolist() == [512.0]


def test_a_group_has_the_settings_of_a_shard_where_it_has_parameters(tmp_path):
    entries, maps = in_buckets(tensors())
    maps[1] = maps[1]._replace(runs=[maps[1].runs[0]._replace(group=1)])
    behind, other = GROUP | {"step": 3}, GROUP | {"lr": 5.0, "cls": torch.optim.AdamW}
    entries[f"{shard_name(0)}.optimizer/shard_0_1"] = {"param_groups": [GROUP, behind]}
    entries[f"{shard_name(1)}.optimizer/shard_0_1"] = {"param_groups": [behind, other]}
    found = torch.load(converted(mapped(tmp_path / "c", entries, maps)) / "common.pt")
    assert found["optimizer"]["optimizer"]["param_groups"] == [GROUP, GROUP | {"lr": 5.0}]


def test_each_models_optimizer_keeps_its_own_settings(tmp_path):
    entries, maps = in_buckets(tensors(), owner="actor.")
    others, other_maps = in_buckets(tensors(), owner="critic.")
    for number in range(2):
        others[f"{shard_name(number, 'critic.')}.optimizer/shard_0_1"]["param_groups"][0]["lr"] = 2
    shared = {name: bucket_common() for name in ("critic", "actor")}
    output = converted(mapped(tmp_path / "c", entries | others, maps + other_maps, shared))
    rates = {
        name: common_of(output)[name]["optimizer"]["optimizer"]["param_groups"][0]["lr"]
        for name in shared
    }
    assert rates == {"actor": 1e-4, "critic": 2}
    state = {f"{name}.{key}": tensors()[key] for name in shared for key in STATES.values()}
    assert same(read_by_torch(output), state | {"w": tensors()["w"]})
    nameless = {"a": bucket_common(), "b": bucket_common()}
    source = mapped(tmp_path / "d" / "c", entries | others, maps + other_maps, nameless)
    assert "does not show where each optimizer's settings belong" in refused(source)


def test_shards_may_list_their_groups_in_another_order(tmp_path):
    """As pipeline stages do up to 0.15. Each has parameters only in its own first group."""
    decayed, spared = GROUP | {"wd_mult": 1.0}, GROUP | {"wd_mult": 0.0}
    entries, maps = in_buckets(tensors())
    for number, (own, empty) in enumerate([(decayed, spared), (spared, decayed)]):
        groups = [own, empty | {"step": 0}]
        entries[f"{shard_name(number)}.optimizer/shard_0_1"] = {"param_groups": groups}
    found = common_of(converted(mapped(tmp_path / "c", entries, maps)))
    assert found["optimizer"]["optimizer"]["param_groups"] == [decayed, spared]


def _differing(name, value):
    def spoil(entries, maps, shared):
        entries[f"{shard_name(1)}.optimizer/shard_0_1"]["param_groups"][0][name] = value

    return spoil


def _other_scale(entries, maps, shared):
    for number in range(2):
        entries[f"{shard_name(number)}.grad_scaler/shard_0_1"] = {"scale": torch.tensor(number)}


def _half_frozen(entries, maps, shared):
    for key in [key for key in entries if key.startswith(shard_name(1))]:
        del entries[key]
    del maps[1]


def _unplaced(entries, maps, shared):
    maps[1] = maps[1]._replace(runs=[], unplaced=[Unplaced((0, 0), 0, 48 * 64, "w")])


def _swapped(entries, maps, shared):
    maps[0].runs[0], maps[1].runs[0] = maps[1].runs[0], maps[0].runs[0]


def _format(name):
    return lambda entries, maps, shared: shared["optimizer"].update(param_state_sharding_type=name)


FLAWS = {
    "differ in lr of parameter group 0": _differing("lr", 1.0),
    "differ in step of parameter group 0": _differing("step", 99),
    "differ in grad_scaler": _other_scale,
    "only a part of a tensor, as when some layers are frozen: w": _half_frozen,
    "through a factory that does more than cut them into runs of rows: w": _unplaced,
    "the result fails its check": _swapped,
    "saved as dp_zero_gather_scatter": _format("dp_zero_gather_scatter"),
    "names fully_reshardable, but it has optimizer.distributed": _format("fully_reshardable"),
    "names no distributed optimizer": lambda entries, maps, shared: shared.pop("optimizer"),
    "it lacks optimizer.distributed.dp_group_idx_1.optimizer": lambda entries, maps, shared: (
        entries.pop(f"{shard_name(1)}.optimizer/shard_0_1")
    ),
    "a fork's own factor": lambda entries, maps, shared: shared["optimizer"].update(
        param_state={0: [{"factor": 2, "step": 100}]}
    ),
}


@pytest.mark.parametrize("words", FLAWS)
def test_what_cannot_be_converted_is_refused_but_for_its_weights(tmp_path, words):
    (entries, maps), shared = in_buckets(tensors()), bucket_common()
    FLAWS[words](entries, maps, shared)
    source = mapped(tmp_path / "c", entries, maps, shared)
    assert words in refused(source)
    assert same(read_by_torch(converted(source, "--weights-only")), {"w": tensors()["w"]})


def test_experts_are_regrouped_only_where_there_are_some(tmp_path):
    assert "trains experts" in refused(mapped(tmp_path / "c"), "--expert-parallel", "yes")
    plain = write(tmp_path / "plain", {"w": random(3)})
    assert "for the distributed optimizer" in refused(plain, "--expert-parallel", "no")


@pytest.mark.parametrize("format", ["fully_reshardable", None])
def test_what_needs_no_conversion_is_copied(tmp_path, format):
    source = save(tmp_path / "c", shared=common() if format else {"iteration": 1})
    found = report("convert", source, tmp_path / "out")
    assert (found["status"], found["format"]) == (0, format)
    assert same(read_by_torch(tmp_path / "out"), tensors())
    assert (tmp_path / "out/common.pt").read_bytes() == (source / "common.pt").read_bytes()


def test_a_models_folder_asks_for_the_format_that_its_optimizers_folder_gets(tmp_path):
    shared = {"content_metadata": {"distrib_optim_sharding_type": "dp_reshardable", "other": 1}}
    assert common_of(converted(write(tmp_path / "c", {"w": random(3)}, shared))) == {
        "content_metadata": {"distrib_optim_sharding_type": "fully_reshardable", "other": 1}
    }


def _flattened(folder, state, true_shape):
    """Two cells, of which each is cut in the middle of a row."""
    entries = {"w": state["w"]}
    for key in STATES.values():
        cells = torch.stack([half.flatten() for half in state[key].chunk(2, dim=1)])[None]
        entries[key.replace(".param.", ".fp32_param.")] = cut(cells, [], [1], [1000])
    write(folder, entries, common(format="fully_sharded_model_space"))
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.mcore_data = {k: {"nd_reformulated_orig_global_shape": true_shape} for k in entries}
    index.mcore_data["w"] = {}
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    return folder


def test_flattened_tensors_get_their_true_shape(tmp_path):
    state = tensors()
    source = _flattened(tmp_path / "c", state, (96, 64))
    assert same(read_by_torch(converted(source)), state)
    assert "legacy GroupedMLP" in refused(_flattened(tmp_path / "d" / "c", state, (64, 96)))
    assert "no flattened tensor" in refused(_flattened(tmp_path / "e" / "c", state, (96, 32)))


def test_stages_that_0_13_chained_differently_get_one_chain(tmp_path):
    """Only the later stage has experts, and so a second optimizer and a prefix."""
    names = {"": "w", "chained_0.": "v", "chained_1.": "mlp.experts.u"}
    state = {name: random(4, seed=len(chain) + len(name)) for chain, name in names.items()}
    old = {f"{chain}optimizer.state.fp32_param.{n}": state[n] for chain, n in names.items()}
    part = {"optimizer": {"param_groups": [{"is_expert_parallel": False}]}}
    shared = {"optimizer": part | {"param_state_sharding_type": "fully_sharded_model_space"}}
    output = converted(write(tmp_path / "c", state | old, shared))
    new = {f"optimizer.state.param.{name}": tensor for name, tensor in state.items()}
    assert same(read_by_torch(output), state | new)
    found = common_of(output)
    assert found["content_metadata"]["chained_optim_avoid_prefix"] is True
    assert {n: each["optimizer"]["param_groups"] for n, each in found["optimizer"].items()} == {
        0: [{"is_expert_parallel": False}],
        1: [{"is_expert_parallel": True}],
    }


def test_a_note_says_what_glu_interleaving_forbids(tmp_path):
    shared = bucket_common(args=argparse.Namespace(moe_mlp_glu_interleave_size=32))
    found = report("convert", mapped(tmp_path / "c", shared=shared), tmp_path / "out")
    assert "Keep the tensor-parallel sizes" in found["notes"][0]


def test_the_maps_show_glu_interleaving_too(tmp_path):
    entries, maps = in_buckets(tensors())
    source = mapped(tmp_path / "c", entries, [m._replace(interleaved={"w": 4}) for m in maps])
    found = report("convert", source, tmp_path / "out")
    assert "Keep the tensor-parallel sizes" in found["notes"][0]


def test_weights_only_drops_the_training_state_and_says_so_in_the_settings(tmp_path):
    kept = {"layers.rng_gate._extra_state/shard_0_1": b"x", "vocabulary/shard_0_1": ["a"]}
    dropped = {"rng_state/shard_0_1": 1, "rerun_state_machine_state/shard_0_1": 2}
    training = {"opt_param_scheduler": {"num_steps": 4}, "rerun_state_machine": {}}
    source = save(tmp_path / "c", shared=common(optimizer="adam") | training, **kept | dropped)
    config = "checkpoint:\n  load_optim: true\n  save_optim: true\n  save_rng: true\n"
    (source / "run_config.yaml").write_text(config)
    output = converted(source, "--weights-only")
    found = read_by_torch(output)
    assert same({"w": found.pop("w")}, {"w": tensors()["w"]}) and found == kept
    arguments = argparse.Namespace(optimizer="adam", no_save_optim=True, no_save_rng=True)
    assert common_of(output) == {"iteration": 100, "args": arguments}
    amended = "checkpoint:\n  load_optim: true\n  save_optim: false\n  save_rng: false\n"
    assert (output / "run_config.yaml").read_text() == amended
    only_state = write(tmp_path / "d" / "c", {MASTER: random(3)})
    assert "holds no weights" in refused(only_state, "--weights-only")


def test_a_runs_folder_gives_a_runs_folder_with_the_companions(tmp_path):
    for iteration in (50, 100):
        folder = mapped(tmp_path / "run" / f"iter_{iteration:07}")
    (tmp_path / "run" / TRACKER).write_text("100")
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "words.txt").write_text("a b")
    (folder / "__9_0.distcp").write_text("left by an older save")
    found = report("convert", tmp_path / "run", tmp_path / "out")
    assert found["status"] == 0 and "not copied: iter_0000050" in found["notes"][-1]
    assert (tmp_path / "out" / TRACKER).read_text() == "100"
    assert (tmp_path / "out/iter_0000100/tokenizer/words.txt").read_text() == "a b"
    assert not (tmp_path / "out/iter_0000100/__9_0.distcp").exists()
    assert findings(tmp_path / "out") == {}


@pytest.mark.parametrize("kind", ["current", "left behind", "damaged"])
def test_the_guards_record_is_carried_over_only_if_it_counts(tmp_path, kind):
    source = mapped(tmp_path / "c")
    witness = source / "__7_0.distcp"
    witness.write_bytes((source / "common.pt").read_bytes())
    guard_record.write(source, witness, {"tensors": {"weights": {"w": ["1"]}}})
    if kind == "left behind":
        witness.unlink()
    if kind == "damaged":
        flip(source / "ckpt_guard.json", 60)
    notes = report("convert", source, tmp_path / "out")["notes"]
    record = guard_record.read(tmp_path / "out")
    assert (record and record["tensors"]) == (
        {"weights": {"w": ["1"]}} if kind == "current" else None
    )
    assert any("cannot be verified" in note for note in notes) == (kind == "damaged")
