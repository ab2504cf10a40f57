"""The position and the settings, with stand-ins for the loops. tests/loops runs the real ones."""

import argparse
import gc
import json
import sys
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

from megatron_ckpt_fix.runtime.guard import loop_hooks, loop_progress, same_run
from megatron_ckpt_fix.runtime.guard.loop_progress import is_loop_loading, position
from megatron_ckpt_fix.runtime.guard.same_run.harmless import is_harmless


@pytest.fixture(autouse=True)
def no_loop():
    loop_progress.shared.clear()
    yield
    loop_progress.shared.clear()


def train():
    """Stands for Megatron-LM's."""


train.__module__ = "megatron.training.training"


def arguments(**values):
    defaults = {"iteration": 3, "consumed_train_samples": 12, "rotary_base": 10000}
    return argparse.Namespace(**defaults | values)


def optimizer(**values):
    inner = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], **values)
    return type("Wrapper", (), {"optimizer": inner})()


def record(resumed):
    run = same_run.merge([same_run.describe(resumed), {}])
    return {"tensors": {}, "run": json.loads(json.dumps(run, allow_nan=False))}


def in_loop(args, resumed):
    _loop = loop_hooks.announce_lm_loop(train, args, args, None)
    return record(resumed)


def between(before, after):
    return same_run.compare(in_loop(arguments(**before), False), in_loop(arguments(**after), True))


def test_the_position_lasts_as_long_as_the_loop():
    def pretrain(args):
        _loop = loop_hooks.announce_lm_loop(train, args, args, None)
        assert position(None, resumed=True) == {"iteration": 3, "samples": 12}
        args.curr_iteration, args.consumed_train_samples = 5, 24
        _call = loop_hooks.announce_save(args, 6)
        assert position(None) == {"iteration": 6, "samples": 24}
        raise RuntimeError

    with pytest.raises(RuntimeError):
        pretrain(arguments())
    gc.collect()
    assert (position(None), position(7), same_run.describe(False)) == ({}, {"iteration": 7}, {})


def test_a_loop_that_an_error_keeps_alive_ends_with_the_next_jobs_load():
    failed, args = arguments(), arguments()
    _loop = loop_hooks.announce_lm_loop(train, failed, failed, None)
    loop_hooks.announce_load(args, optimizer(), None)
    assert position(3, resumed=True) == {}


@pytest.mark.parametrize(("step", "saved"), [(3, {"iteration": 3}), (0, {})])
def test_a_foreign_loop_has_no_position_after_a_load(step, saved):
    args = SimpleNamespace()
    call = loop_hooks.announce_save(args, step)
    assert position(step) == saved and not is_loop_loading()
    call = loop_hooks.announce_load(args, optimizer(), None)
    assert is_loop_loading()
    del call
    assert position(step, resumed=True) == {} and not is_loop_loading()


def test_nothing_is_kept_alive():
    args, trained = arguments(), optimizer()
    loop_hooks.announce_load(args, trained, None)
    references = weakref.ref(args), weakref.ref(trained)
    del args, trained
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_setting_that_no_list_knows_is_compared():
    found = between({"brand_new": 1.0, "cap": float("inf")}, {"brand_new": 2, "cap": float("inf")})
    assert found.differences == {"settings": ["settings: brand_new is 2, was 1.0"]}
    assert found.equal == []


def test_harmless_and_one_sided_settings_are_no_alarm():
    before = {"save": "a", "teacher": "/a", "tensor_model_parallel_size": 1, "dropped": 1}
    found = between(before, {"save": "b", "teacher": "/b", "tensor_model_parallel_size": 2, "n": 1})
    assert found == (["settings"], [], ["data (no loader of Megatron's feeds this job)"], {}, {})


@pytest.mark.parametrize(
    "name",
    [
        "rotary_base",
        "moe_router_load_balancing_type",
        "global_batch_size",
        "logits_load_kd_loss_alpha",
    ],
)
def test_no_pattern_hides_arithmetic(name):
    assert not is_harmless(name)


def test_the_seed_is_a_setting_where_the_samples_cannot_be_read():
    found = between({"seed": 1, "train_iters": 6}, {"seed": 2, "train_iters": 9})
    assert found.differences == {"settings": ["settings: seed is 2, was 1"]}


@pytest.mark.parametrize("overrides", [False, True])
def test_an_override_may_change_what_the_scheduler_does_not_save(overrides):
    after = {"lr_wsd_decay_iters": 9, "override_opt_param_scheduler": overrides}
    found = between({"lr_wsd_decay_iters": 5}, after)
    assert bool(found.differences) != overrides and found.equal == []
    assert found.changed == ["settings (lr_wsd_decay_iters is 9, was 5)"] * overrides


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_micro_batch_may_change_only_with_the_layout(ranks):
    saved = in_loop(arguments(micro_batch_size=2), False) | {"ranks": 1}
    live = in_loop(arguments(micro_batch_size=1), True) | {"ranks": ranks}
    found = same_run.compare(saved, live)
    assert (bool(found.differences), bool(found.changed)) == (ranks == 1, ranks == 2)


def test_no_secret_is_recorded():
    secrets = {
        "wandb_key": "hunter2",
        "hub_token": "hunter2",
        "service": "https://me:hunter2@localhost",
        "data_path": ["s3://me:hunter2@bucket/text"],
        "unnamed": "hunter2" * 5,
    }
    assert "hunter2" not in json.dumps(in_loop(arguments(**secrets), False))


def test_a_frameworks_own_options_are_left_out(monkeypatch):
    megatrons = SimpleNamespace(add_megatron_arguments=lambda p: p.add_argument("--rotary-base"))
    monkeypatch.setitem(sys.modules, "megatron.training.arguments", megatrons)
    first, second = arguments(start_rollout_id=0), arguments(start_rollout_id=3, rotary_base=5)
    call = loop_hooks.announce_save(first, 3)
    saved = record(False)
    del call
    loop_hooks.announce_load(second, optimizer(), None)
    found = same_run.compare(saved, record(True))
    assert found.differences == {"settings": ["settings: rotary_base is 5, was 10000"]}


@dataclass
class Model:
    rotary_base: int = 10000
    set_for_each_pass: int = 0


@dataclass
class Container:
    model: Model = field(default_factory=Model)


def test_bridges_config_without_what_changes_as_it_runs():
    first, second, reference = Container(), Container(Model(5)), Container(Model(7))
    loop_hooks.announce_load(first, optimizer(), None)
    first.model.set_for_each_pass = 1
    call = loop_hooks.announce_save(first, 0)
    saved = record(False)
    del call, first
    loop_hooks.announce_load(second, optimizer(), None)
    loop_hooks.announce_load(reference, None, None)
    found = same_run.compare(saved, record(True))
    assert found.differences == {"settings": ["settings: model.rotary_base is 5, was 10000"]}
    loop_hooks.announce_load(reference, optimizer(), None)
    found = same_run.compare(saved, record(True))
    assert "settings (this process has loaded several configurations)" in found.left_out


@pytest.mark.parametrize(("configured", "is_overruled"), [(1e-6, True), (1e-8, False)])
def test_an_option_is_judged_by_the_groups_and_not_by_the_saving_job(configured, is_overruled):
    """That job may itself have been overruled."""
    saved = in_loop(arguments(adam_eps=1e-6), False)
    args, trained = arguments(adam_eps=configured), optimizer(eps=configured)
    loop_hooks.announce_load(args, trained, None)
    trained.optimizer.param_groups[0].update(eps=1e-8, lr=0.5, fused=True)
    found = same_run.compare(saved, in_loop(args, True))
    remarks = [text.partition(". To")[0] for text in found.remarks.get("settings", [])]
    expected = "the optimizer resumes with the checkpoint's eps 1e-08, not the configured 1e-06"
    assert (remarks, found.differences) == ([expected] * is_overruled, {})


def test_the_padding_of_a_hand_written_loop():
    def with_rows(rows):
        weights = {"embedding.word_embeddings.weight": ["0", f"{rows}x32 bfloat16"]}
        return {"tensors": {"weights": weights | {"output_layer.weight": []}}}

    assert same_run.compare(with_rows(128), with_rows(128)).differences == {}
    (text,) = same_run.compare(with_rows(128), with_rows(256)).differences["settings"]
    assert "padded to 256 tokens, was 128" in text and text.endswith("vocab_size=128")
