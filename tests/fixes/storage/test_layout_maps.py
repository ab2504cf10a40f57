"""The maps that a save writes, and what a load through them reads, tolerates and refuses.

That such a load is exact is shown by tests/layouts.
"""

import dataclasses
import hashlib
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import in_job

from megatron_ckpt_fix.runtime.disk import layout_map, sidecar
from megatron_ckpt_fix.runtime.disk.checked_files import CheckedFolder
from megatron_ckpt_fix.runtime.optimizer_view import slots_of
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.usefixtures("reshardable_formats")]
BASE = Scenario("", "fused", shape=Shape(qwen=True, kv_heads=2))
PROJECTION = "decoder.layers.self_attention.linear_proj.weight"


def with_the_fixes(case):
    """Stock has no maps, and one of its ranks can wait for ever for another that has failed."""
    return lambda: None if os.environ["MEGATRON_CKPT_FIX_DISABLE"] else case()


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def new_job(seed, **options):
    from megatron.core import parallel_state

    from megatron_ckpt_fix.selftest.job import Job

    parallel_state.destroy_model_parallel()
    job = Job(dataclasses.replace(BASE, **options), seed)
    job.train_step(seed)
    return job


def new_folder():
    return Path(of_all_ranks(tempfile.mkdtemp(dir=os.environ["SCRATCH"]))[0])


def saved(job, folder=None, then=lambda folder: None):
    from megatron_ckpt_fix.selftest import saving

    folder = folder or new_folder()
    saving.save(job, folder)
    if dist.get_rank() == 0:
        then(folder)
    dist.barrier()
    return folder


def digest(job):
    tensors = [*job.gpt.parameters()]
    for optimizer in job.optimizer.chained_optimizers:
        for slot in slots_of(optimizer):
            tensors += [slot.master, slot.state["exp_avg"], slot.state["exp_avg_sq"]]
    bits = [each.detach().reshape(-1).view(torch.uint8) for each in tensors if each is not None]
    return hashlib.sha256(bytes(torch.cat(bits).tolist())).hexdigest()


def attempt(folder, job):
    """On each rank: the error's text, whether the job's state changed, and our lines in the log."""
    from megatron_ckpt_fix.selftest import saving

    lines, error, before = [], "", digest(job)
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)
    try:
        saving.load(job, folder, random=False)
    except BaseException as caught:  # torch's CheckpointException is not an Exception.
        error = str(caught)
    logging.getLogger("megatron_ckpt_fix").removeHandler(handler)
    return of_all_ranks({"error": error, "changed": digest(job) != before, "lines": lines})


def first_map(folder):
    return folder / layout_map.names_in(CheckedFolder(folder))[0]


def unlist_maps(folder):
    if found := sidecar.current(folder):
        sidecar.write(folder, {k: each for k, each in found.files.items() if "ckpt_map" not in k})


def garble_map(folder):
    path = first_map(folder)
    path.write_bytes(path.read_bytes().replace(b"[64,", b"[65,").replace(b"[0,", b"[1,", 1))


def masters_on_weights():
    """For each layout: the number of maps, and the share of the weights that their runs give."""
    from megatron.core import dist_checkpointing

    found = []
    for options in ({"tp": 2, "bucket_size": 1000}, {"dp": 2}, {"dp": 2, "experts": True}):
        folder = saved(new_job(1, **options))
        tensors, stored = dist_checkpointing.load_plain_tensors(str(folder)), CheckedFolder(folder)
        buckets = layout_map.bucket_keys(tensors)
        weights = {k: v for k, v in tensors.items() if k.endswith("weight")}
        rebuilt = {key: torch.full_like(weight, torch.nan) for key, weight in weights.items()}
        for name in layout_map.names_in(stored):
            shard = layout_map.read(stored, name)
            for run in shard.runs:
                masters = tensors[buckets[shard.shard, run.bucket, "param"]]
                place = tuple(map(slice, run.box.offset, run.box.end))
                rebuilt[run.key][place] = masters[run.start :][: run.box.size].view(run.box.shape)
        equal = sum(rebuilt[key].equal(weight) for key, weight in weights.items())
        found.append([len(list(folder.glob("ckpt_map*"))), equal / len(weights)])
    return found


@with_the_fixes
def weights_saved_first():
    """Frameworks save the weights apart, and then give the optimizer the same dict."""
    from megatron.core import dist_checkpointing

    job = new_job(1, tp=2)
    together = saved(job)
    model = job.gpt.sharded_state_dict()
    dist_checkpointing.save(model, str(new_folder()))
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    apart = new_folder()
    dist_checkpointing.save(job.optimizer.sharded_state_dict(model, metadata=metadata), str(apart))
    return [first_map(folder).read_text() for folder in (together, apart)]


@with_the_fixes
def saved_over():
    folder = saved(new_job(1, tp=2))
    saved(new_job(1, dp=2), folder)
    return sorted(path.name for path in folder.glob("ckpt_map*"))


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
def frozen_now():
    return attempt(saved(new_job(1, tp=2)), new_job(2, pp=2, special="frozen"))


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


@with_the_fixes
def ranks_of_a_shard_differ():
    """Some releases keep these experts among the dense parameters."""
    layout = {"dp": 2, "experts": True, "expert_count": 4, "expert_ranks": 1, "expert_tp": 2}
    return attempt(saved(new_job(1, **layout)), new_job(2, **layout))


@with_the_fixes
def flipped_bit():
    from torch.distributed.checkpoint import FileSystemReader

    def flip(folder):
        places = FileSystemReader(folder).read_metadata().storage_data.items()
        place = max((at for key, at in places if "exp_avg" in key.fqn), key=lambda at: at.length)
        content = bytearray((folder / place.relative_path).read_bytes())
        content[place.offset + place.length // 2] ^= 1
        (folder / place.relative_path).write_bytes(content)

    return attempt(saved(new_job(1, tp=2), then=flip), new_job(2, pp=2))


@with_the_fixes
def chunks_read():
    """For each rank: the bytes of state that it reads, over those that it keeps."""
    from megatron_ckpt_fix.runtime.storage.resharding import transfer

    def counted(*arguments):
        for key, archive in read_ahead(*arguments):
            sizes.extend(map(archive.size_of, archive.storages()))
            yield key, archive

    found, read_ahead = [], transfer.read_ahead
    for saving, loading in ({"tp": 2}, {"pp": 2}), ({"pp": 2}, {"dp": 2}), ({"tp": 2}, {"tp": 2}):
        folder, job, sizes = saved(new_job(1, **saving)), new_job(2, **loading), []
        with mock.patch.object(transfer, "read_ahead", counted):
            assert not attempt(folder, job)[0]["error"]
        kept = sum(3 * slot.master.nbytes for slot in slots_of(job.optimizer.chained_optimizers[0]))
        found.append(of_all_ranks(sum(sizes) / kept))
    return found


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


def require_load(ranks):
    assert [(rank["error"], rank["changed"]) for rank in ranks] == [("", True)] * 2


def test_the_map_places_each_master_on_its_weight(seen):
    stock, fixed = seen["masters_on_weights"]
    assert stock == [[0, 0]] * 3
    assert fixed == [[2, 1], [1, 1], [3, 1]]


def test_a_dict_that_was_saved_before_gives_the_same_map(seen):
    together, apart = seen["weights_saved_first"][1]
    assert together == apart and "linear_fc1.weight" in apart


@pytest.mark.full("the journal's tests cover the removal of sidecars")
def test_a_save_over_another_leaves_none_of_its_maps(seen):
    assert seen["saved_over"][1] == ["ckpt_map.optimizer.distributed.dp_group_idx_0.json"]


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


@pytest.mark.full("the sweep of layouts freezes parameters too")
def test_state_that_the_job_does_not_need_is_left(seen):
    require_load(seen["frozen_now"][1])


@pytest.mark.full("stock trains this layout wrongly")
def test_a_shard_whose_ranks_hold_different_parts_resumes_as_on_stock(seen):
    require_load(seen["ranks_of_a_shard_differ"][1])


@pytest.mark.full("it is a rare setting")
def test_interleaved_state_moves_only_in_whole_parameters(seen):
    moved, *others = seen["interleaved"][1]
    require_load(moved)
    for refused in others:
        require_refusal(refused, "experts.linear_fc1.weight is GLU-interleaved")


def test_a_flipped_bit_is_refused_on_every_rank(seen):
    for rank in seen["flipped_bit"][1]:
        assert "CRC" in rank["error"] and ".distcp" in rank["error"]


@pytest.mark.full("the benchmark measures this too")
def test_a_rank_reads_only_the_chunks_that_it_needs(seen):
    whole_chunks, cut_chunks, same_layout = seen["chunks_read"][1]
    assert whole_chunks == [1, 1] and same_layout == [0, 0]
    assert all(1 <= share < 1.5 for share in cut_chunks)
