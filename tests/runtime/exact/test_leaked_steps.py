"""What no small job reaches: forks with other optimizers, and with other values in the lists."""

import copy

import pytest
import torch

from megatron_ckpt_fix.runtime.errors import CheckpointFixError
from megatron_ckpt_fix.runtime.exact.leaked_state import drop_leaked_state, settle_leaked_steps


def optimizer(*pieces, format="dp_reshardable"):
    return {"param_state_sharding_type": format, "param_state": {0: {"bf16": [list(pieces)]}}}


@pytest.mark.job
@pytest.mark.full("it imports Megatron")
def test_each_optimizer_keeps_its_own_step_and_a_filler_is_none():
    state = {
        "actor": optimizer({"step": 7}, {"step": torch.ones(1)}),
        "critic": [optimizer({"step": 9})],
    }
    assert drop_leaked_state(state, {"actor": optimizer(), "critic": [optimizer()]}) == {
        ("actor",): {7},
        ("critic", 0): {9},
    }
    assert state["actor"] == state["critic"][0] == {"param_state_sharding_type": "dp_reshardable"}


@pytest.mark.job
@pytest.mark.full("it imports Megatron")
@pytest.mark.parametrize(
    "kept", [optimizer({"step": 7, "scale": 2}), optimizer({"step": 7}, format="fully_reshardable")]
)
def test_what_is_not_known_to_be_a_copy_stays(kept):
    state = copy.deepcopy(kept)
    assert (drop_leaked_state(state, optimizer()), state) == ({}, kept)


def test_groups_without_a_step_get_that_of_the_parameters():
    groups = [{"lr": 1}, {"step": None}]
    settle_leaked_steps({"optimizer": {"param_groups": groups}}, {(): {7.0}}, together=False)
    assert groups == [{"lr": 1, "step": 7}, {"step": 7}]


def test_a_load_of_the_weights_alone_is_not_warned_of_the_steps(monkeypatch):
    monkeypatch.setenv("MEGATRON_CKPT_FIX_STRICT", "1")
    leaked = {("optimizer",): {1.0, 7.0}}
    settle_leaked_steps({"optimizer": {}}, leaked, together=False)
    with pytest.raises(CheckpointFixError, match="different step counts"):
        settle_leaked_steps({"optimizer": {"optimizer": {"param_groups": [{}]}}}, leaked, False)
