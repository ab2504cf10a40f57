"""Loads that ask for keys which the checkpoint lacks, with and without the user's permission."""

import dataclasses
import logging
import os
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_ckpt_fix.selftest.scenarios import FULLY, Scenario, Shape

pytestmark = [pytest.mark.release, pytest.mark.job]
VARIABLE = "MEGATRON_CKPT_FIX_ALLOW_MISSING"
STAGES = Scenario("stages", "fused", FULLY, pp=2, shape=Shape(qwen=True))
HEAD = "output_layer.weight"  # Only the last stage has it.
GATED = "decoder.layers.mlp.linear_fc1.weight"  # A factory splits it.


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def new_job(scenario, seed):
    from megatron.core import parallel_state

    from megatron_ckpt_fix.selftest.job import Job

    parallel_state.destroy_model_parallel()
    return Job(scenario, seed)


def template(job, with_optimizer, is_loading, without=()):
    from megatron_ckpt_fix.selftest import saving

    metadata = saving._content_metadata(job.scenario)
    state = saving._sharded_state(job, metadata, is_loading, with_optimizer)
    model = {name: entry for name, entry in state["model"].items() if entry.key not in without}
    return {"model": model} | ({"optimizer": state["optimizer"]} if with_optimizer else {})


def weights(job):
    return {name: param.detach().clone() for name, param in job.gpt.named_parameters()}


def saved(state):
    from megatron.core import dist_checkpointing

    folder = of_all_ranks(tempfile.mkdtemp(dir=os.environ["SCRATCH"]))[0]
    dist_checkpointing.save(state, folder)
    return folder


def attempt(patterns, work):
    """On each rank: the result or the error's text, the error's types, and our lines in the log."""
    lines, kinds = [], []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)
    with mock.patch.dict(os.environ, {VARIABLE: patterns, "MEGATRON_CKPT_FIX_STRICT": "1"}):
        try:
            result = work()
        except BaseException as error:  # torch's CheckpointException is not an Exception.
            result, kinds = str(error), [kind.__name__ for kind in type(error).__mro__]
    return of_all_ranks({"result": result, "kinds": kinds, "lines": lines})


def critic_from_actor(patterns, scenario=STAGES, optimizer=False, parallel=False, **options):
    """The result is the names of the weights that are the critic's own, after which it trains."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import fully_parallel
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    def start():
        state = dist_checkpointing.load(template(critic, optimizer, True), folder, **options)
        critic.gpt.load_state_dict(state["model"])
        critic.optimizer.reload_model_params()
        new = [name for name, now in weights(critic).items() if not now.equal(actors[name])]
        assert all(weights(critic)[name].equal(initial[name]) for name in new)
        critic.train_step(1)
        return new

    actor = new_job(scenario, 1)
    actor.train_step(1)
    actors, folder = weights(actor), saved(template(actor, optimizer, False, (HEAD, GATED)))
    critic = new_job(scenario, 2)
    initial = weights(critic)
    if parallel:
        plain = strategy.TorchDistLoadShardedStrategy()
        options["sharded_strategy"] = fully_parallel.FullyParallelLoadStrategyWrapper(plain)
    return attempt(patterns, start)


def small_load(patterns, asked, stored="ac", **options):
    """The checkpoint has `a` and `c`, which are ones. What the job gives is zeros."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    def entry(key, value):
        if key == "resharded":  # Saved as one shard, and asked for as two.
            shards = 1 if value else 2
            place = divmod(dist.get_rank(), shards)
            return ShardedObject(key, value, (shards,), place[1:], replica_id=place[0])
        if "object" in key or "rng" in key or "extra" in key:
            return ShardedObject(key, value, (1,), (0,), replica_id=dist.get_rank())
        tensor, flexible = torch.tensor([value]), {"allow_shape_mismatch": key == "flexible"}
        return ShardedTensor.from_rank_offsets(key, tensor, replica_id=dist.get_rank(), **flexible)

    def load():
        state = {"list": [entry(key, 0) for key in asked]}
        return list(map(int, dist_checkpointing.load(state, folder, **options)["list"]))

    folder = saved({key: entry(key, 1) for key in stored})
    return attempt(patterns, load)


def allowed():
    return critic_from_actor(" output_layer.* , *.linear_fc1.weight,embedding.*")


def allowed_in_a_fully_parallel_load():
    replicas = dataclasses.replace(STAGES, pp=1, dp=2)
    return critic_from_actor(f"{HEAD},{GATED}", replicas, parallel=True, strict="raise_all")


def allowed_without_validation():
    return critic_from_actor(f"{HEAD},{GATED}", validate_access_integrity=False)


def one_stage_lacks_a_key():
    if os.environ["MEGATRON_CKPT_FIX_DISABLE"]:
        return None  # On stock, the first stage would wait for the second.
    return critic_from_actor(GATED)


def optimizer_is_asked_for():
    return critic_from_actor("*", optimizer=True)


def small_loads():
    from megatron.core.dist_checkpointing.strategies.torch import MCoreLoadPlanner

    found = {key: small_load("", ["a", key]) for key in ADVICE}
    found["list"] = small_load("b,object", ["a", "b", "object", "c"])
    found["shards"] = small_load("", ["resharded"], stored=["resharded"])
    found["lenient"] = small_load("b", ["a", "b", "c", "d"], strict="log_unexpected")
    always = property(lambda planner: True, lambda planner, value: None)
    with (  # As slime's patch of Megatron.
        mock.patch.object(MCoreLoadPlanner, "_validate_global_shapes"),
        mock.patch.object(MCoreLoadPlanner, "allow_partial_load", always, create=True),
    ):
        found |= {f"fork {each}": small_load(each, ["a", "b", "d"]) for each in ("", "b", "b,d")}
    return found


def strict_loads():
    found = {key: small_load("", ["a"], ["a", key], strict="raise_all") for key in SKIPPED_BY}
    found["advised"] = small_load("", ["a"], ["a", *SKIPPED_BY], strict="raise_unexpected")
    found["absent"] = small_load("", ["a", "rng_state"], strict="raise_all")
    if not os.environ["MEGATRON_CKPT_FIX_DISABLE"]:  # On stock, rank 0 would wait for rank 1.
        found["on one"] = critic_from_actor(GATED, strict="raise_unexpected")
    return found


SKIPPED_BY = {"rng_state": "--no-load-rng", "optimizer.state.exp_avg.a": "--no-load-optim"}
ADVICE = {
    "b": VARIABLE,
    "flexible": VARIABLE,
    "layer._extra_state": VARIABLE,
    "object": VARIABLE,
    "rng_state": "--no-load-rng",
    "vision.rng_state": "--no-load-rng",
    "chained_1.optimizer.state.exp_avg.b": "--no-load-optim",
}


def listed(rank):
    return [line.partition(" allows: ")[2] for line in rank["lines"] if VARIABLE in line]


def test_allowed_keys_keep_their_values_and_are_listed(seen):
    stock, (first, last) = seen["allowed"]
    assert all("from model not in state dict" in rank["result"] for rank in stock)
    gated = "decoder.layers.0.mlp.linear_fc1.weight"
    assert (first["result"], last["result"]) == ([gated], [gated, HEAD])
    assert (listed(first), listed(last)) == ([f"{GATED}, {HEAD}"], [])
    assert "weights-only load verified" in first["lines"][-1]


@pytest.mark.full("it differs only in Megatron's own code")
def test_a_fully_parallel_load_under_raise_all(seen):
    for rank in seen["allowed_in_a_fully_parallel_load"][1]:
        assert len(rank["result"]) == 3 and HEAD in rank["result"], rank


@pytest.mark.full("it differs only in who writes the list")
def test_ranks_that_may_be_alone_list_their_own_keys(seen):
    first, last = seen["allowed_without_validation"][1]
    assert (listed(first), listed(last)) == ([GATED], [f"{GATED}, {HEAD}"])


def test_a_missing_key_is_one_error_on_every_rank(seen):
    for rank in seen["one_stage_lacks_a_key"][1]:
        assert f"lacks 1 key that the job asks for: {HEAD}. If the model" in rank["result"]
        assert {"CheckpointFixError", "CheckpointException"} <= set(rank["kinds"])
    stock, fixed = seen["small_loads"]
    for key, advice in ADVICE.items():
        for before, now in zip(stock[key], fixed[key], strict=True):
            assert advice not in before["result"] and set(before["kinds"]) < set(now["kinds"])
            assert f"asks for: {key}. " in now["result"] and advice in now["result"]
    assert all("another number of shards" in rank["result"] for rank in fixed["shards"])


def test_a_strict_load_fails_on_every_rank_and_names_the_option(seen):
    stock, fixed = seen["strict_loads"]
    for case, option in (SKIPPED_BY | {"absent": "--no-load-rng"}).items():
        for before, now in zip(stock[case], fixed[case], strict=True):
            assert "CheckpointingException" in before["kinds"] and option not in before["result"]
            assert {"CheckpointFixError", *before["kinds"]} <= set(now["kinds"])
            assert option in now["result"]
            assert ("use raise_unexpected" in now["result"]) == (case in SKIPPED_BY)
    assert [rank["result"] for rank in fixed["advised"]] == [[1]] * 2
    assert all(f"the job asks for: {HEAD}. " in rank["result"] for rank in fixed["on one"])


@pytest.mark.usefixtures("reshardable_formats")
def test_the_optimizer_is_not_loaded_in_part(seen):
    for rank in seen["optimizer_is_asked_for"][1]:
        assert "the optimizer cannot be loaded in part" in rank["result"] and not listed(rank)


def test_values_keep_their_places_in_a_list(seen):
    found = seen["small_loads"][1]
    assert [rank["result"] for rank in found["list"]] == [[1, 0, 0, 1]] * 2
    assert [rank["result"] for rank in found["lenient"]] == [[1, 0, 1]] * 2


def test_a_fork_that_skips_every_key_is_held_to_the_patterns(seen):
    found = seen["small_loads"][1]
    for unset, some, both in zip(found["fork "], found["fork b"], found["fork b,d"], strict=True):
        assert unset["result"] == both["result"] == [1, 0, 0]
        assert "lacks 1 key that the job asks for: d." in some["result"]
