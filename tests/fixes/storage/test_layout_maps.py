"""The maps that a save writes, and what a load through them reads and tolerates.

That such a load is exact is shown by tests/layouts.
"""

from unittest import mock

import pytest
import torch
from mapped_jobs import attempt, first_map, new_job, require_load, saved, with_the_fixes
from support import in_job
from test_saved_folder import new_folder, of_all_ranks

from megatron_ckpt_fix.runtime.disk import layout_map
from megatron_ckpt_fix.runtime.disk.checked_files import CheckedFolder
from megatron_ckpt_fix.runtime.optimizer_view import slots_of

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.usefixtures("reshardable_formats")]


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
def frozen_now():
    return attempt(saved(new_job(1, tp=2)), new_job(2, pp=2, special="frozen"))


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


@pytest.mark.full("the sweep of layouts freezes parameters too")
def test_state_that_the_job_does_not_need_is_left(seen):
    require_load(seen["frozen_now"][1])


@pytest.mark.full("stock trains this layout wrongly")
def test_a_shard_whose_ranks_hold_different_parts_resumes_as_on_stock(seen):
    require_load(seen["ranks_of_a_shard_differ"][1])


def test_a_flipped_bit_is_refused_on_every_rank(seen):
    for rank in seen["flipped_bit"][1]:
        assert "CRC" in rank["error"] and ".distcp" in rank["error"]


@pytest.mark.full("the benchmark measures this too")
def test_a_rank_reads_only_the_chunks_that_it_needs(seen):
    whole_chunks, cut_chunks, same_layout = seen["chunks_read"][1]
    assert whole_chunks == [1, 1] and same_layout == [0, 0]
    assert all(1 <= share < 1.5 for share in cut_chunks)
