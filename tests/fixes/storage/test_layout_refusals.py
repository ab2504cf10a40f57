"""Optimizer state that cannot be mapped to a job is refused before anything changes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mapped_jobs import attempt, first_map, new_job, require_load, saved, with_the_fixes
from support import in_job

from megatron_ckpt_fix.runtime.disk import sidecar

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.usefixtures("reshardable_formats")]

PROJECTION = "decoder.layers.self_attention.linear_proj.weight"


def unlist_maps(folder):
    if found := sidecar.current(folder):
        sidecar.write(folder, {k: each for k, each in found.files.items() if "ckpt_map" not in k})


def garble_map(folder):
    path = first_map(folder)
    path.write_bytes(path.read_bytes().replace(b"[64,", b"[65,").replace(b"[0,", b"[1,", 1))


@with_the_fixes
def without_maps():
    folder = saved(new_job(1, tp=2), then=unlist_maps)
    return attempt(folder, new_job(2, dp=2)), attempt(folder, new_job(2, tp=2))


def without_maps_in_equal_buckets():
    experts = {"dp": 4, "experts": True, "expert_count": 4}
    folder = saved(new_job(1, **experts, expert_ranks=4), then=unlist_maps)
    return attempt(folder, new_job(2, **experts, expert_ranks=2, expert_tp=2))


@with_the_fixes
def with_a_garbled_map():
    folder = saved(new_job(1, tp=2), then=garble_map)
    return attempt(folder, new_job(2, dp=2)), attempt(folder, new_job(2, tp=2))


@with_the_fixes
def with_a_lost_map():
    folder = saved(new_job(1, tp=2), then=lambda folder: first_map(folder).unlink())
    return attempt(folder, new_job(2, dp=2)), attempt(folder, new_job(2, tp=2))


@with_the_fixes
def frozen_then():
    return attempt(saved(new_job(1, tp=2, special="frozen")), new_job(2, pp=2))


@with_the_fixes
def other_masters():
    folder = saved(new_job(1, tp=2, precision_aware=True))
    return attempt(folder, new_job(2, dp=2, precision_aware=True, remainders=False))


@with_the_fixes
def merged_groups():
    return attempt(saved(new_job(1, tp=2, decoupled_lr=True)), new_job(2, dp=2))


def transposed(job):
    """The last layer stores its projection through a factory that is no mere cut."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    def sharded_state_dict(**options):
        state = plain(**options)
        for name, entry in state.items():
            if name.endswith("layers.1.self_attention.linear_proj.weight"):
                state[name] = ShardedTensorFactory("odd", entry.data, build, torch.t, (0, 0, rank))
        return state

    def build(key, tensor, replica_id, _):
        return ShardedTensor.from_rank_offsets(key, tensor.t().contiguous(), replica_id=replica_id)

    plain, rank = job.gpt.sharded_state_dict, dist.get_rank()
    job.gpt.sharded_state_dict = sharded_state_dict
    return job


@with_the_fixes
def unknown_factory():
    own_keys = {"dp": 2, "trained": "late"}
    folder = saved(transposed(new_job(1, **own_keys)))
    other = attempt(folder, transposed(new_job(2, **own_keys, bucket_size=1000)))
    return other, attempt(folder, transposed(new_job(2, **own_keys)))


def training_only(*layers):
    """The projections of those layers, which are all of one size."""
    from megatron_ckpt_fix.selftest import model

    def train_only(gpt, _):
        for name, param in gpt.named_parameters():
            param.requires_grad_(any(f"{n}.self_attention.linear_proj.w" in name for n in layers))
        gpt.register_forward_hook(lambda _, __, output: output.requires_grad_())

    return mock.patch.object(model, "_train_only", train_only)


@with_the_fixes
def other_parameters_of_one_size():
    own_keys = {"dp": 2, "trained": "late"}  # So that the two layers' boxes are equal too.
    with training_only(0):
        folder = saved(new_job(1, **own_keys))
    with training_only(1):
        return attempt(folder, new_job(2, **own_keys))


@with_the_fixes
def unplaced_in_equal_buckets():
    def job(seed, **layout):
        made = new_job(seed, trained="dense", **layout)
        own = made.optimizer.sharded_state_dict
        made.optimizer.sharded_state_dict = lambda _, **options: own({}, **options)
        return made

    with training_only(0, 1):  # Half of two, or all of one.
        folder = saved(job(1, tp=2))
        return attempt(folder, job(2, pp=2)), attempt(folder, job(2, tp=2))


@with_the_fixes
def interleaved():
    def job(seed, rows=4, **layout):
        made = new_job(seed, dp=2, experts=True, expert_count=2, **layout)
        made.gpt.config.moe_mlp_glu_interleave_size = rows  # Only Bridge and GPU kernels act on it.
        return made

    folder = saved(job(1, expert_ranks=2))
    halved = attempt(folder, job(2, expert_ranks=1, expert_tp=2))
    others = [attempt(folder, job(2, rows, expert_ranks=2)) for rows in (8, None)]
    return attempt(folder, job(2, expert_ranks=1)), halved, *others


@pytest.fixture(scope="module")
def seen(tmp_path_factory, transformer_engine):
    scratch = str(tmp_path_factory.mktemp("folders"))
    with in_job(__name__, ranks=2, path=[transformer_engine], SCRATCH=scratch) as jobs:
        yield jobs


def require_refusal(ranks, cause):
    for rank in ranks:
        assert cause in rank["error"] and "megatron-ckpt-fix convert /" in rank["error"]
        assert not rank["changed"]
        has_remedy = "has no map" in cause or ".json is" in cause
        assert ("OUT --weights-only`" not in rank["error"]) == has_remedy


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("without_maps", "it has no map of its dp_reshardable buckets"),
        ("with_a_garbled_map", "dp_group_idx_0.json is damaged or from another save"),
        ("with_a_lost_map", "dp_group_idx_0.json is missing"),
        ("unknown_factory", "odd is stored through a factory that does more than cut"),
        ("unplaced_in_equal_buckets", "this job does not give the optimizer's sharded_state_dict"),
    ],
)
@pytest.mark.sample(case=["with_a_garbled_map", "unknown_factory"])
def test_what_cannot_be_mapped_resumes_only_on_its_own_layout(seen, case, cause):
    other, same = seen[case][1]
    require_refusal(other, cause)
    require_load(same)
    assert any(cause in line for line in same[0]["lines"]) == case.startswith("with_")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("frozen_then", f"no state for all or a part of {PROJECTION}"),
        ("other_parameters_of_one_size", "linear_proj.weight, which may have been frozen then"),
        ("other_masters", "store_param_remainders"),
        ("merged_groups", "in one parameter group, but they were saved in groups that differ in"),
    ],
)
@pytest.mark.sample(case=["frozen_then"])
def test_state_that_was_never_saved_is_refused(seen, case, cause):
    require_refusal(seen[case][1], cause)


@pytest.mark.full("it takes four ranks")
def test_another_layout_with_buckets_of_the_same_sizes_is_noticed(tmp_path, transformer_engine):
    with in_job(__name__, ranks=4, path=[transformer_engine], SCRATCH=str(tmp_path)) as jobs:
        stock, fixed = jobs["without_maps_in_equal_buckets"]
    assert [rank["error"] for rank in stock] == [""] * 4  # It gives experts each other's state.
    require_refusal(fixed, "it has no map")


@pytest.mark.full("it is a rare setting")
def test_interleaved_state_moves_only_in_whole_parameters(seen):
    moved, *others = seen["interleaved"][1]
    require_load(moved)
    for refused in others:
        require_refusal(refused, "experts.linear_fc1.weight is GLU-interleaved")
