"""The saved settings of one chain of optimizers, given to another."""

import copy
import types

import pytest
import torch

from megatron_ckpt_fix.runtime.errors import CheckpointFixError
from megatron_ckpt_fix.runtime.exact.chain_shapes import fit_chains
from megatron_ckpt_fix.runtime.exact.common_steps import (
    complete_steps,
    level_steps,
    warn_of_lost_steps,
)
from megatron_ckpt_fix.runtime.exact.group_settings import move_step


def group(**settings):
    return {"wd_mult": 1.0, "is_expert_parallel": False, "bias_correction": True} | settings


def part(*groups):
    inner = {"param_groups": list(groups)}
    return {"optimizer": inner, "param_state_sharding_type": "fully_reshardable"}


def fitted(saved, wanted):
    common = {"optimizer": copy.deepcopy(saved)}
    complete_steps(common, {"optimizer": wanted})
    fit_chains(common, {"optimizer": wanted}, validating=True)
    return common["optimizer"]


def test_experts_keep_a_rate_of_their_own_in_both_directions():
    dense, experts = group(max_lr=1.0, step=4), group(max_lr=2.0, step=4)
    one = part(dense, experts)
    two = {0: part(dense), 1: part(experts | {"is_expert_parallel": True})}
    assert fitted(one, two) == two
    assert fitted(two, one) == one


def test_an_empty_group_takes_the_step_of_its_chain():
    saved = {0: part(group(step=4)), 1: part(group(is_expert_parallel=True))}
    assert fitted(saved, saved)[1] == part(group(is_expert_parallel=True, step=4))


@pytest.mark.parametrize("actor", [group(), group(step=2)], ids=["not begun", "behind"])
def test_numbered_optimizers_that_are_no_chain_keep_their_own_steps(actor):
    dense = {0: part(actor), 1: part(group(step=5))}
    assert fitted(dense, dense) == dense
    sparse = {
        role: {
            0: each,
            1: part(each["optimizer"]["param_groups"][0] | {"is_expert_parallel": True}),
        }
        for role, each in dense.items()
    }
    assert fitted(sparse, sparse) == sparse


def test_only_groups_of_the_common_state_can_have_lost_their_step(monkeypatch):
    monkeypatch.setenv("MEGATRON_CKPT_FIX_STRICT", "state")
    template, cycle = {"optimizer": part(group())}, []
    cycle.append(cycle)  # What a sharded object holds is opaque to Megatron.
    moments = {"param_state": {0: {"exp_avg_sq": torch.ones(2)}}}
    loaded = {"optimizer": part(group()) | moments, "object": cycle}
    per_rank = {"optimizer": {"param_state_sharding_type": "dp_reshardable"}}
    warn_of_lost_steps(loaded, complete_steps(per_rank, template), validating=True)
    with pytest.raises(CheckpointFixError, match="moments but not its step"):
        warn_of_lost_steps(loaded, complete_steps(copy.deepcopy(template), template), True)


@pytest.mark.parametrize(
    ("saved_by", "live", "moves"),
    [("foreach", {}, True), ("bias_correction", {}, False), ("foreach", {"step": 0}, False)],
    ids=["torch to fused", "DeepSpeed to DeepSpeed", "torch to DeepSpeed"],
)
def test_the_step_moves_only_into_an_adam_that_counts_in_its_groups(saved_by, live, moves):
    inner = types.SimpleNamespace(adam_w_mode=True, state={0: live})
    state = {"param_groups": [{saved_by: True}], "state": {0: {"step": 3, "exp_avg": 1}}}
    move_step(inner, state)
    steps = state["param_groups"][0].get("step"), state["state"][0].get("step")
    assert steps == ((3, None) if moves else (None, 3))


def test_a_group_without_a_shard_takes_the_step_of_its_optimizer():
    groups = [group(), group(step=4), group(step=2)]
    level_steps(groups)
    assert [each["step"] for each in groups] == [4, 4, 4]


@pytest.mark.parametrize(
    "saved",
    [part(group(wd_mult=0.0)), part(group(max_lr=1.0), group(max_lr=2.0))],
    ids=["none", "several"],
)
def test_a_group_without_one_clear_counterpart_is_refused(saved):
    wanted = {0: saved, 1: part(group(max_lr=3.0, is_expert_parallel=True))}
    with pytest.raises(CheckpointFixError, match=r"max_lr 3\.0.*--no-load-optim"):
        fitted(saved, wanted)


def test_other_groups_in_the_same_chain_are_left_to_megatron():
    saved = part(group(max_lr=1.0))
    assert fitted(saved, part(group(max_lr=1.0), group(max_lr=2.0))) == saved
