"""The speed fixes on real Megatron, by counts of the work that is done, on stock and fixed."""

import collections
import contextlib
import dataclasses
import gc
import hashlib
import io
import pickle
import sys
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expectations import at_least, has_fault
from support import in_job
from test_saved_folder import new_folder, of_all_ranks
from torch.distributed._shard.sharded_tensor import ShardedTensor as TorchShardedTensor
from torch.distributed._shard.sharded_tensor import api
from torch.distributed.checkpoint import default_planner

pytestmark = [pytest.mark.release, pytest.mark.job]

LAYERS, EXPERTS, WIDTH = 3, 8, 16  # The last is the longest axis, as in real models.
SHARDS = LAYERS * EXPERTS * 2


def gated_experts(seed, ranks=2):
    """Those of this rank, if so many share them, as Megatron's experts describe their weights."""
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.transformer.mlp import apply_swiglu_sharded_factory

    weights = torch.rand(LAYERS, EXPERTS, 4, WIDTH, generator=torch.Generator().manual_seed(seed))
    state, (replica, rank) = {}, divmod(dist.get_rank(), ranks)
    for layer in range(LAYERS):
        for expert in range(rank, EXPERTS, ranks):
            place = (0, layer, LAYERS), (1, expert, EXPERTS)
            shard = ShardedTensor.from_rank_offsets(
                "fc1", weights[layer, expert], *place, prepend_axis_num=2, replica_id=replica
            )
            state[f"{layer}.{expert}"] = apply_swiglu_sharded_factory(shard, place)
    return state


def slices():
    """As the distributed optimizer describes a bucket."""
    from megatron.core.dist_checkpointing import ShardedTensor

    own = range(dist.get_rank() * SHARDS // 2, (dist.get_rank() + 1) * SHARDS // 2)
    shard = ShardedTensor.from_rank_offsets
    return {str(n): shard("bucket", torch.full((3,), n), (0, n, SHARDS)) for n in own}


@contextlib.contextmanager
def counting_calls():
    """By name. A mock would be a framework's replacement, from which the fixes stand back."""
    counts = collections.Counter()

    def note(frame, event, function):
        if event in ("call", "c_call"):
            counts[frame.f_code.co_name if event == "call" else function.__name__] += 1

    sys.setprofile(note)
    try:
        yield counts
    finally:
        sys.setprofile(None)


def digest(state):
    content = b"".join(bytes(tensor.clone().untyped_storage()) for tensor in state.values())
    return hashlib.sha256(content).hexdigest()


def items_of(folder):
    """Each one's place in the index, its values by torch's own reader, and who wrote it."""
    index, items, by_torch = pickle.loads((folder / ".metadata").read_bytes()), [], 0
    for key, at in index.storage_data.items():
        if key.offset is not None:
            content = (folder / at.relative_path).read_bytes()[at.offset :][: at.length]
            by_torch += b".data/serialization_id" in content
            tensor = torch.load(io.BytesIO(content), weights_only=True)
            items.append((repr(key), at.relative_path, tensor.tolist()))
    described = [repr(index.state_dict_metadata[key]) for key in ("fc1", "bucket")]
    return {"content": [described, sorted(items)], "by torch": by_torch}


def saved_and_loaded(ranks_at_load=2):
    from megatron.core import dist_checkpointing

    folder, template = new_folder(), gated_experts(2, ranks_at_load)
    live = {key: factory.data for key, factory in template.items()}
    with counting_calls() as at_save:
        dist_checkpointing.save(gated_experts(1) | slices(), str(folder))
    with counting_calls() as at_load:
        loaded = dist_checkpointing.load(template, str(folder))
    saved = {key: factory.data for key, factory in gated_experts(1, ranks_at_load).items()}
    return items_of(folder) | {
        "save": of_all_ranks(at_save),
        "load": of_all_ranks(at_load),
        "is exact": of_all_ranks(digest({key: loaded[key] for key in live}) == digest(saved)),
        "copies": sum(loaded[key].data_ptr() != live[key].data_ptr() for key in live),
    }


def loaded_on_another_layout():
    return saved_and_loaded(ranks_at_load=1)["is exact"]


def saved_asynchronously():
    import toy

    folder = new_folder()
    with contextlib.closing(toy.asynchronous_saving()[0](persistent=False)) as queue:
        queue.schedule_async_request(toy.begin(folder, gated_experts(1) | slices()))
        queue.maybe_finalize_async_calls(blocking=True)
    return items_of(folder)


def shards_looked_at():
    """By one rank, to find each of its shards under its number among those of all ranks."""
    from megatron.core.dist_checkpointing.strategies.torch import mcore_to_pyt_state_dict
    from torch.distributed.checkpoint.metadata import MetadataIndex

    shards, looks = list(slices().values()), []
    container = mcore_to_pyt_state_dict({"bucket": shards})["bucket"]

    class Watched(tuple):
        def __iter__(self):
            looks.append(self)
            return super().__iter__()

    for shard in shards:
        shard.global_offset = Watched(shard.global_offset)
    for number, shard in enumerate(shards):
        index = MetadataIndex("bucket", [shard.global_offset[0]], SHARDS + number)
        assert container.__get_tensor_shard__(index) is shard.data
    count = len(looks)
    with pytest.raises(ValueError, match="Could not find shard"):
        container.__get_tensor_shard__(MetadataIndex("bucket", [1]))
    return count


def refusals_of_own_shards():
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    def shard(number, rows=2, dtype=None, **changes):
        data = torch.ones(rows, dtype=dtype)
        found = ShardedTensor.from_rank_offsets("w", data, (0, number, 4), prepend_axis_num=1)
        vars(found).update(changes)
        return found

    cases = {
        "sound": [shard(0), shard(2)],
        "twice": [shard(1), shard(1)],
        "outside": [shard(0), shard(0, global_offset=(4, 0))],
        "off the grid": [shard(0), shard(1, global_offset=(1, 1))],
        "two dtypes": [shard(0), shard(1, dtype=torch.int32)],
        "two sizes": [shard(0), shard(1, rows=3)],
        "too large a whole": [shard(0, global_shape=(5, 2))],
        "too small a whole": [shard(0, global_shape=(3, 2))],
    }
    found = {}
    for name, shards in cases.items():
        try:
            made = strategy.sharded_tensor_to_torch_sharded_tensor(shards)
            whole = dataclasses.replace(made.metadata(), shards_metadata=[])
            found[name] = "accepted", repr((whole, made.local_shards(), made.mcore_sh_ten))
        except (ValueError, RuntimeError) as error:
            found[name] = "refused", str(error)
    return found


def overlap_between_ranks():
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    shards, planner = list(slices().values()), strategy.MCoreSavePlanner(flatten_state_dict=False)
    if dist.get_rank():
        shards[-1].global_offset = (1,)
    planner.set_up_planner(strategy.mcore_to_pyt_state_dict({"bucket": shards}))
    with pytest.raises(ValueError) as refusal:
        planner.create_global_plan(of_all_ranks(planner.create_local_plan()))
    return str(refusal.value)


def is_for_common_state(first, *_):
    """`checkpoint-read-unchecked` reads it without torch's planner."""
    return isinstance(first, str) and first.startswith("common_state")


def under_replaced_checks():
    """What each replacement gets to see. slime makes the first, and ms-swift the next two."""
    found = {}
    for owner, name in (
        (TorchShardedTensor, "_init_from_local_shards_and_global_metadata"),
        (api, "validate_non_overlapping_shards_metadata"),
        (default_planner, "_validate_global_plan"),
        (default_planner, "_create_read_items"),
    ):
        with mock.patch.object(owner, name, wraps=getattr(owner, name)) as replacement:
            result = saved_and_loaded()
        seen_by_it = [c for c in replacement.call_args_list if not is_for_common_state(*c.args)]
        found[name] = len(seen_by_it), result["is exact"]
        if name == "_validate_global_plan" and replacement.called:
            found["validated"] = sorted(replacement.call_args.args[1].state_dict_metadata)
    return found


def collections_by_generation():
    """With a collector that is eager, and has few old objects to go by."""
    from megatron.core import dist_checkpointing

    def note(phase, info):
        callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if phase == "start" and "megatron.core.dist_checkpointing.strategies.torch" in callers:
            found[step].add(info["generation"])

    folder, found = str(new_folder()), {"save": set(), "load": set()}
    gc.callbacks.append(note)
    for step in found:
        state = slices()
        gc.freeze()
        gc.collect()
        gc.set_threshold(20, 1, 1)
        getattr(dist_checkpointing, step)(state, folder)
    after = [gc.get_threshold()]
    with contextlib.suppress(TypeError):
        dist_checkpointing.save(None, folder, content_metadata={})
    return [sorted(each) for each in found.values()], [*after, gc.get_threshold()]


@pytest.fixture(scope="module")
def seen(tmp_path_factory, resiliency):
    scratch = str(tmp_path_factory.mktemp("folders"))
    with in_job(__name__, adam="native", ranks=2, path=resiliency, SCRATCH=scratch) as jobs:
        yield jobs


def calls(result, step, name):
    return [counts.get(name, 0) for counts in result[step]]


def test_the_checkpoint_and_the_loaded_state_are_stocks(seen):
    stock, fixed = seen["saved_and_loaded"]
    assert fixed["content"] == stock["content"] and len(stock["content"][1]) == 2 * SHARDS
    assert fixed["is exact"] == stock["is exact"] == [True, True]


@pytest.mark.full("the plans for other layouts are compared with torch's in test_grid_plans.py")
def test_another_layout_loads_it(seen):
    assert seen["loaded_on_another_layout"] == ([True, True], [True, True])


@pytest.mark.parametrize("job", ["saved_and_loaded", "saved_asynchronously"])
def test_plain_shards_are_written_without_torch_save(seen, job):
    stock, fixed = seen[job]
    assert (stock["by torch"], fixed["by torch"]) == (2 * SHARDS, 0)
    assert fixed["content"] == stock["content"]


def test_a_rank_describes_only_its_own_shards(seen, release):
    stock, fixed = seen["saved_and_loaded"]
    placeholders = SHARDS * has_fault("placeholders-for-all-shards", release)
    for step in ("save", "load"):
        # torch calls it once for each shard that it is told of.
        assert min(calls(stock, step, "_parse_and_validate_remote_device")) >= placeholders
        assert calls(fixed, step, "_parse_and_validate_remote_device") == [0, 0]


def test_shards_that_torch_refuses_are_refused_in_its_words(seen):
    stock, fixed = seen["refusals_of_own_shards"]
    assert fixed == stock
    assert [name for name in stock if stock[name][0] == "accepted"] == ["sound"]


def test_chunks_are_not_compared_in_pairs(seen, release):
    stock, fixed = seen["saved_and_loaded"]
    pairs = 0 if at_least(release, "0.21.0") else SHARDS * (SHARDS - 1) // 2
    assert calls(stock, "save", "_check_box_overlap")[0] == pairs
    assert calls(fixed, "save", "_check_box_overlap") == [0, 0]
    assert min(calls(stock, "load", "_check_shard_metadata_pair_overlap")) >= SHARDS**2 // 2
    assert calls(fixed, "load", "_check_shard_metadata_pair_overlap") == [0, 0]


def test_an_overlap_between_ranks_is_still_refused(seen, release):
    if not at_least(release, "0.15.3"):
        pytest.skip("this release refuses a shard off the grid earlier, on its rank alone")
    stock, fixed = seen["overlap_between_ranks"]
    assert fixed == stock and stock.startswith(
        "Failed to validate global plan: key:bucket has over"
    )


def test_gated_weights_are_joined_without_a_copy(seen):
    stock, fixed = seen["saved_and_loaded"]
    assert (stock["copies"], fixed["copies"]) == (LAYERS * EXPERTS // 2, 0)


def test_a_shard_is_found_without_a_search(seen, release):
    if not has_fault("shards-searched-one-by-one", release):
        pytest.skip("this release leaves the search to torch")
    own = SHARDS // 2
    assert seen["shards_looked_at"] == (own * (own + 1) // 2, 2 * own)


def test_no_full_collection_runs_during_a_save_or_a_load(seen):
    (stock, _), (fixed, thresholds) = seen["collections_by_generation"]
    assert (stock, fixed) == ([[0, 1, 2]] * 2, [[0, 1]] * 2)
    assert thresholds == [[20, 1, 1]] * 2  # After a success, and after a failure.


def test_a_frameworks_replacement_sees_all_that_it_sees_on_stock(seen, release):
    stock, fixed = seen["under_replaced_checks"]
    assert fixed["_create_read_items"][0] > 0
    assert ("fc1" in fixed.get("validated", [])) != at_least(release, "0.21.0")
    assert fixed == stock
