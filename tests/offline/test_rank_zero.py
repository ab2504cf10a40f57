"""Common states that fit only rank 0, in shapes that no small job has."""

import io
import pickle

import pytest
import torch
from commands import differences, findings, report, run
from states import SQUARE, save, seal, stale, tensors
from support import snapshot

from megatron_ckpt_fix.offline.amending import with_values
from megatron_ckpt_fix.offline.reader.checkpoint import Checkpoint

FUSED = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "bias_correction": True}
NATIVE = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "amsgrad": False}
EXPERT, OFFLOAD = {"is_expert_parallel": True}, {"offload_fraction": 0.5}
FORMAT = "param_state_sharding_type"
full = pytest.mark.full("each command forks several workers")


def part(*groups, format="fully_reshardable", **more):
    groups = [FUSED | group for group in groups]
    return {"optimizer": {"param_groups": groups}, **({FORMAT: format} if format else {}), **more}


def chain(*parts):
    return {"iteration": 100, "optimizer": dict(enumerate(parts)) if parts[1:] else parts[0]}


def experts(prefix=""):
    return {
        (prefix if key != "w" else "") + key[:-1] + "mlp.experts.w": tensor
        for key, tensor in tensors().items()
    }


def with_experts(folder, shared, in_shard=False):
    if not in_shard:
        return save(folder, tensors() | experts(), shared)
    save(folder, tensors() | experts(), **{"common_state/shard_0_1": shared})
    (folder / "common.pt").unlink()
    return folder


def loaded(folder):
    """As stock loads it."""
    item = Checkpoint(folder).common
    content = (folder / item.file).read_bytes()[item.start :][: item.length]
    found = torch.load(io.BytesIO(content), weights_only=True)
    return found[0] if isinstance(found, list) else found


def repaired(source):
    before, out = snapshot(source), source.with_name("out")
    found = report("repair", source, out)
    assert snapshot(source) == before
    return [each["kind"] for each in found["findings"]], loaded(out)


@pytest.mark.parametrize("in_shard", [False, True])
@pytest.mark.parametrize("own", [{}, {"step": None}, {"step": 0}, {"step": 50}])
@pytest.mark.sample(own=[{}])
def test_the_experts_get_the_step_of_the_other_groups(tmp_path, own, in_shard):
    dense = part({"step": 100}, {"step": 100})
    source = with_experts(tmp_path / "c", chain(dense, part(*[EXPERT | own] * 2)), in_shard)
    assert list(findings(source, "--quick")) == list(findings(source)) == ["step-missing"]
    assert report("inspect", source)["resumes_on"] == "none"
    assert repaired(source) == ([], chain(dense, part(*[EXPERT | {"step": 100}] * 2)))
    assert all(key.endswith(".step") for key in differences(source, tmp_path / "out"))


@full
def test_torchs_adam_gets_its_common_step(tmp_path):
    def plain(group, **state):
        return {"state": state, "param_groups": [NATIVE | group]}

    dense = plain({}, common_step=torch.tensor(100.0))
    source = with_experts(tmp_path / "c", chain(dense, plain(EXPERT)))
    assert list(findings(source)) == ["step-missing"]
    assert repaired(source) == ([], chain(dense, plain(EXPERT, common_step=100)))


@full
def test_several_repairs_of_a_checkpoint_with_checksums(tmp_path):
    shared = chain(part({"step": 100}, {})) | {"class": torch.optim.AdamW}
    source = seal(save(tmp_path / "c", stale(), shared))
    assert set(findings(source)) == {"step-missing", "optimizer-classes", "stale-weights"}
    mended = chain(part({"step": 100}, {"step": 100})) | {"class": "torch.optim.adamw.AdamW"}
    assert repaired(source) == ([], mended)
    assert report("inspect", tmp_path / "out")["sidecar"]


@full
def test_a_step_in_doubt_is_not_guessed(tmp_path):
    shared = chain(part({"step": 100}, {"step": 99}), part(EXPERT))
    source = with_experts(tmp_path / "c", shared)
    assert "cannot be filled in" in findings(source)["step-missing"]
    assert repaired(source) == (["step-missing", "steps-disagree"], shared)


@full
def test_an_offloaded_group_may_really_be_behind(tmp_path):
    shared = chain(part(OFFLOAD | {"step": 100}), part(OFFLOAD | EXPERT | {"step": 99}))
    assert repaired(with_experts(tmp_path / "c", shared)) == (["steps-disagree"], shared)


@full
def test_a_step_that_no_group_has_is_lost_unless_there_was_no_update(tmp_path):
    shared = chain(part({}))
    assert repaired(save(tmp_path / "c", shared=shared)) == (["step-lost"], shared)
    assert findings(save(tmp_path / "new", tensors() | {SQUARE: torch.zeros(96, 64)}, shared)) == {}


@pytest.mark.parametrize(
    "shared",
    [
        chain(part({"step": 100}), {"optimizer": {"param_groups": [{"momentum": 0.9}]}}),
        chain(part(OFFLOAD | {"step": 100}, OFFLOAD, format=None)),
        chain(part({"step": 100}, format="dp_reshardable", param_state={0: {"bf16": [[]]}})),
        chain(part({"step": 100}, format="dp_reshardable", param_state={0: [{"scale": 2}]})),
        chain(part({"step": 100})) | {"critic_optimizer": part({})},
    ],
    ids=["muon", "counted on the host", "an empty share", "a fork's own", "not yet trained"],
)
@full
def test_no_false_alarm(tmp_path, shared):
    source = save(tmp_path / "c", shared=shared)
    assert (findings(source), report("check", source)["notes"]) == ({}, [])
    assert report("inspect", source)["resumes_on"] != "none"


def leaky(folder, *pieces):
    lists = {0: {(torch.bfloat16, torch.float32): [list(pieces)]}}
    shared = chain({FORMAT: "dp_reshardable", "param_state": lists})
    key = "optimizer.distributed.dp_group_idx_0.optimizer/shard_0_1"
    return save(folder, shared=shared, **{key: part({"step": 100})["optimizer"]})


@pytest.mark.parametrize(
    "pieces",
    [
        [{"step": torch.tensor(100.0)}, {"step": torch.ones(1)}, {"step": torch.ones(9)}],
        [{"padding": False}, {"padding": True}],
    ],
    ids=["steps and fillers", "flags"],
)
def test_leaked_state_is_dropped(tmp_path, pieces):
    source = leaky(tmp_path / "c", *pieces)
    assert list(findings(source, "--quick")) == ["rank-state-leaked"]
    found = report("inspect", source)
    assert (found["resumes_on"], found["resumes_with_fixes_on"]) == (
        "none",
        "other-data-parallel-sizes",
    )
    assert "rank 0's own" in found["notes"][0]
    assert repaired(source) == ([], chain({FORMAT: "dp_reshardable", "param_state": {}}))


@full
def test_leaked_steps_that_the_groups_lack_are_kept(tmp_path):
    source = leaky(tmp_path / "c", {"step": torch.tensor(99.0)})
    assert "cannot be dropped" in findings(source)["rank-state-leaked"]
    assert repaired(source) == (["rank-state-leaked", "steps-disagree"], loaded(source))


@pytest.mark.parametrize(
    ("others", "side"), [([], "without"), ([part(EXPERT | {"step": 100})], "with")]
)
def test_the_chain_ties_a_checkpoint_to_expert_parallelism_or_none(tmp_path, others, side):
    source = with_experts(tmp_path / "c", chain(part({"step": 100}), *others))
    found = report("inspect", source)
    assert found["resumes_on"] == f"{side}-expert-parallelism"
    assert found["resumes_with_fixes_on"] == "any"
    assert f"stock: layouts {side} expert parallelism" in run("inspect", source)[1]
    (note,) = report("check", source)["notes"]
    assert f"only {side} expert parallelism" in note and findings(source) == {}


@pytest.mark.parametrize(
    ("prefix", "others"),
    [
        ("chained_1.", []),
        ("", [part(EXPERT | {"step": 100}, format=None, fp32_from_fp16_params=[[]])]),
    ],
    ids=["keys", "masters"],
)
@full
def test_stages_that_differ_are_beyond_repair(tmp_path, prefix, others):
    shared = chain(part({"step": 100}, format=None), *others)
    source = save(tmp_path / "c", tensors() | experts(prefix), shared)
    assert repaired(source) == (["stages-differ"], shared)
    assert report("inspect", source)["resumes_on"] == "none"
    assert findings(seal(source)) == {}
    assert "a load needs the fixes" in report("check", source)["notes"][0]


@full
def test_a_pickle_without_room_is_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr("pickletools.optimize", lambda content: content)
    shared = chain(part({"step": 100}, {}))
    source = save(tmp_path / "c", shared=shared)
    assert repaired(source) == (["step-missing"], shared)
    assert "cannot amend" in report("repair", source, tmp_path / "again")["notes"][-1]


def test_only_a_plain_dict_is_amended():
    content = pickle.dumps({"a": [{}], "b": ({},)}, 2)
    amended = with_values(content, {("a", "0", "step"): 2**40}, "")
    assert pickle.loads(amended) == {"a": [{"step": 2**40}], "b": ({},)}
    assert with_values(content, {("b", "0", "step"): 1}, "") is None


def test_numbered_optimizers_that_are_no_chain_may_differ_in_their_steps(tmp_path):
    actor, critic = part({}), part({"step": 100})
    assert "step-missing" not in findings(
        save(tmp_path / "c", tensors(), chain(actor, critic)), "--quick"
    )
