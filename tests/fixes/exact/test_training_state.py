"""Optimizer and random state where no scenario can show it, through the installed Megatron."""

import copy
import os
import tempfile
from pathlib import Path

import pytest
import torch
from expectations import at_least
from support import in_job

from megatron_ckpt_fix.selftest.scenarios import Scenario

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.network]


def new_job(**options):
    from megatron_ckpt_fix.selftest.job import Job

    return Job(Scenario("test", "fused", **options), seed=1)


def dummy_step_keeps_loaded_weights():
    job = new_job(offload=0.5, precision_aware=True)
    for param in job.gpt.parameters():
        param.data.fill_(0.25)
    job.optimizer.optimizer.dummy_step()
    return all(bool((param == 0.25).all()) for param in job.gpt.parameters())


def where_device_state_is_sent():
    """On the CPU a wrong device does no harm, so record what is asked for."""
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    params = [torch.ones(4), torch.ones(4)]
    classes = dict.fromkeys(("cpu_optimizer_cls", "gpu_optimizer_cls"), torch.optim.AdamW)
    hybrid = HybridDeviceOptimizer(params, 0.5, **classes)
    hybrid.dummy_step()
    moment = hybrid.gpu_optimizer.state[params[1]]["exp_avg"]
    asked = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to and args[0] is moment:
                asked.append(args[1])
            return func(*args, **(kwargs or {}))

    with Spy():
        hybrid._move_new_state_to_right_device()
    return " ".join(asked)


def saved_padding():
    job = new_job()
    job.train_step(1)
    state = job.optimizer.sharded_state_dict(
        {}, metadata={"distrib_optim_sharding_type": "dp_reshardable"}
    )
    entries = (
        e for buckets in state["param_state"][0].values() for share in buckets for e in share
    )
    # Deterministic mode fills uninitialised memory with NaN.
    return sorted(
        {str(x) for e in entries if e["padding"].unwrap() for x in e["exp_avg"].data.tolist()}
    )


def state_moved_by_a_load():
    from megatron.core import parallel_state

    moved = []
    for options in ({}, {"offload": 0.5, "precision_aware": True}):
        parallel_state.destroy_model_parallel()
        job = new_job(**options)
        job.train_step(1)
        inner = job.optimizer.optimizer

        def tensors(inner=inner):
            owners = getattr(inner, "sub_optimizers", [inner])
            return [t for o in owners for p, s in o.state.items() for t in (p, s["exp_avg"])]

        before = tensors()
        job.optimizer.load_state_dict(job.optimizer.state_dict())
        moved.append({t.data_ptr() for t in before} != {t.data_ptr() for t in tensors()})
    return moved


def masters_follow_weights_loaded_after_a_template():
    job = new_job(precision_aware=True, remainders=False)
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    if not hasattr(job.optimizer.chained_optimizers[0], "sharded_param_state_dp_reshardable"):
        metadata["distrib_optim_sharding_type"] = "dp_zero_gather_scatter"
    job.optimizer.sharded_state_dict({}, is_loading=True, metadata=metadata)
    for param in job.gpt.parameters():
        param.data.fill_(0.25)
    job.optimizer.reload_model_params()
    states = job.optimizer.optimizer.state.values()
    return {bool((state["master_param"] == 0.25).all()) for state in states} == {True}


def settings_of_colliding_groups():
    job = new_job(decoupled_lr=True)
    job.train_step(1)
    for index, group in enumerate(job.optimizer.param_groups):
        group.update(eps=10.0**-index, max_lr=1.0, min_lr=0.0, is_decoupled_lr=False)
    job.optimizer.load_state_dict(job.optimizer.state_dict())
    found = [group["eps"] for group in job.optimizer.param_groups]
    return found == [10.0**-index for index in range(len(found))]


def a_rate_that_would_be_ignored():
    job = new_job()
    job.train_step(1)
    state = job.optimizer.state_dict()
    for group in job.optimizer.param_groups:
        group["max_lr"] = 0.5
    os.environ["MEGATRON_CKPT_FIX_STRICT"] = "1"
    job.optimizer.load_state_dict(state)


def the_removed_format_by_name():
    job = new_job()
    job.train_step(1)
    metadata = {"distrib_optim_sharding_type": "fully_sharded_model_space"}
    job.optimizer.sharded_state_dict(job.gpt.sharded_state_dict(), metadata=metadata)


def save_with_a_share_between_parameters():
    from megatron_ckpt_fix.selftest import saving

    job = new_job(dp=4, bucket_size=40)  # A bias and a weight of 32 each, aligned to 64.
    job.train_step(1)
    with tempfile.TemporaryDirectory() as folder:
        saving.save(job, Path(folder))


def version_1_of_the_rank_streams():
    from megatron_ckpt_fix.runtime.exact.rank_streams import own_rank_streams

    record = {
        "version": 1,
        "world_size": 1,
        "first": {"a": 1, "b": 2},
        "differences": {0: {"b": 3}},
    }
    entry = {"a": 1, "b": 2, "ckpt_fix_rank_streams": record}
    return own_rank_streams(entry, [entry], None, None)


def layerwise_round_trip():
    """The real class around two Adams, since Muon itself needs a further package."""
    from megatron.core import parallel_state
    from megatron.core.optimizer import ChainedOptimizer, layer_wise_optimizer

    parts = []
    for _ in range(2):
        parallel_state.destroy_model_parallel()
        job = new_job(distributed=False)
        job.train_step(1)
        parts.append(job.optimizer.chained_optimizers[0])
    optimizer = object.__new__(layer_wise_optimizer.LayerWiseDistributedOptimizer)
    ChainedOptimizer.__init__(optimizer, parts)
    state = copy.deepcopy(optimizer.state_dict())
    job.train_step(2)
    optimizer.load_state_dict(state)
    now, saved = (each[1]["fp32_from_fp16_params"][0] for each in (optimizer.state_dict(), state))
    return all(map(torch.equal, now, saved))


def moments_of_a_fresh_fused_adam_over_bf16_weights():
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    job = new_job(distributed=False)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, clip_grad=0.0), [job.model])
    optimizer.sharded_state_dict({"model": job.gpt.sharded_state_dict()})
    inner = optimizer.chained_optimizers[0].optimizer
    for param in job.gpt.parameters():
        param.grad = torch.ones_like(param)
    inner.step()
    return sorted({str(state["exp_avg"].dtype) for state in inner.state.values()})


def a_frameworks_patches_of_the_optimizer():
    job, calls = new_job(), []
    job.train_step(1)
    inner = job.optimizer.optimizer
    with inner.register_load_state_dict_post_hook(lambda _: calls.append("hook")):
        job.optimizer.load_state_dict(job.optimizer.state_dict())
    real = inner.load_state_dict
    inner.load_state_dict = lambda state: calls.append("patch") or real(state)
    job.optimizer.load_state_dict(job.optimizer.state_dict())
    return calls


def groups_saved_in_another_order():
    job = new_job(decoupled_lr=True)
    job.train_step(1)
    before = [group["max_lr"] for group in job.optimizer.param_groups]
    state = job.optimizer.state_dict()
    state["optimizer"]["param_groups"].reverse()
    job.optimizer.load_state_dict(state)
    return len(set(before)) > 1 and before == [g["max_lr"] for g in job.optimizer.param_groups]


@pytest.fixture(scope="module")
def seen(transformer_engine):
    with in_job(__name__, path=[transformer_engine]) as jobs:
        yield jobs


def test_allocating_offloaded_state_keeps_loaded_weights(seen, release):
    assert seen["dummy_step_keeps_loaded_weights"] == (at_least(release, "0.21.0"), True)


def test_a_device_adamw_keeps_its_state_on_the_device(seen, release):
    stock = "cuda" if at_least(release, "0.21.0") else "cpu"
    assert seen["where_device_state_is_sent"] == (stock, "cuda")


@pytest.mark.usefixtures("reshardable_formats")
def test_padding_is_saved_as_zeros(seen):
    assert seen["saved_padding"] == (["nan"], ["0.0"])


def test_a_load_keeps_the_state_where_it_is(seen):
    assert seen["state_moved_by_a_load"] == ([True, True], [False, False])


def test_fresh_moments_have_the_optimizers_dtype(seen):
    assert seen["moments_of_a_fresh_fused_adam_over_bf16_weights"] == (["torch.float32"],) * 2


def test_a_frameworks_patches_of_the_optimizer_still_run(seen):
    assert seen["a_frameworks_patches_of_the_optimizer"] == (["hook", "patch"],) * 2


def test_groups_that_only_changed_places_keep_their_settings(seen):
    assert seen["groups_saved_in_another_order"][1] is True


def test_fused_masters_follow_a_weights_only_load(seen):
    assert seen["masters_follow_weights_loaded_after_a_template"][1] is True


def test_groups_that_differ_in_any_setting_stay_apart(seen, release):
    stock_pairs_by_position = not at_least(release, "0.14.0")
    assert seen["settings_of_colliding_groups"] == (stock_pairs_by_position, True)


def test_an_ignored_learning_rate_gets_a_warning(seen):
    fixed = seen["a_rate_that_would_be_ignored"][1]
    assert "max_lr 0.01, not the configured 0.5" in fixed and "override_opt_param" in fixed


def test_the_removed_format_is_refused_with_a_remedy(seen, release):
    if not at_least(release, "0.16.1"):
        pytest.skip("this release still has the format")
    stock, fixed = seen["the_removed_format_by_name"]
    assert "flattened_range" in stock and "Save as fully_reshardable" in fixed


def test_a_share_between_parameters_is_refused_with_a_remedy(release):
    if release not in ("0.16.1", "0.21.0"):
        pytest.skip("four ranks are slow, and the releases between are alike")
    with in_job(__name__, ranks=4) as jobs:
        stock, fixed = jobs["save_with_a_share_between_parameters"]
    assert "empty bucket" in stock and "Use a larger bucket_size" in fixed


def test_version_1_of_the_rank_streams_still_opens(seen):
    assert seen["version_1_of_the_rank_streams"][1] == {"a": 1, "b": 3}


def test_the_layerwise_optimizer_loads_its_own_state(seen, release):
    if not at_least(release, "0.16.1"):
        pytest.skip("this release has none")
    stock, fixed = seen["layerwise_round_trip"]
    assert "'list' object has no attribute 'values'" in stock and fixed is True
