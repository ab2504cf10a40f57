"""Each rank's random streams, through the helpers in the order in which the loops call them."""

import contextlib
import os
import pickle
import tempfile
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from support import TESTS, in_job

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.network]

SAMPLE = TESTS / "samples/streams-v2"
KEY = "ckpt_fix_rank_streams"
STRICT = "assume_ok_unexpected log_unexpected log_all raise_unexpected raise_all ignore_all"


def streams(rank):
    return {
        "same": (3, (1, 2), None),
        "np_rng_state": ("MT19937", numpy.full(2, rank, numpy.uint32), 7),
        "tracker": {"name": torch.tensor([rank], dtype=torch.uint8)},
        "whose": f"of rank {rank}",
    }


def whose(entry):
    number = int(entry["tracker"]["name"])
    assert entry["whose"] == f"of rank {number}" and entry["same"] == (3, (1, 2), None)
    kind, words, position = entry["np_rng_state"]
    assert (kind, list(words), position) == ("MT19937", [number] * 2, 7)
    return number


def of_the_loop(entry):
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    return ShardedObject("rng_state", [entry], (1, 1), (0, 0), replica_id=dist.get_rank())


def from_every_rank(value):
    dist.all_gather_object(found := [None] * dist.get_world_size(), value)
    return found


@contextlib.contextmanager
def gathers_of_streams():
    """Gives a list that gets each value with streams in it that is sent to all ranks."""
    seen, gather = [], dist.all_gather_object

    def watched(object_list, obj, *args, **kwargs):
        if b"of rank" in pickle.dumps(obj):
            seen.append(obj)
        return gather(object_list, obj, *args, **kwargs)

    with mock.patch.object(dist, "all_gather_object", watched):
        yield seen


def save(folder, keep="keep_rank_streams"):
    from megatron.core import dist_checkpointing

    from megatron_ckpt_fix.runtime.exact import rank_streams, stream_shards

    state = {"rng_state": of_the_loop(streams(dist.get_rank()))}
    getattr(rank_streams, keep)(state["rng_state"], dist.group.WORLD)
    stream_shards.add_own_streams(state)
    os.makedirs(folder, exist_ok=True)
    dist_checkpointing.save(state, str(folder))


def load(folder, ours=True, parallel=False, strict="raise_all"):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import fully_parallel
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    from megatron_ckpt_fix.runtime.exact import rank_streams, stream_shards

    template, strategy = {"rng_state": of_the_loop(None)}, TorchDistLoadShardedStrategy()
    if parallel:
        strategy = fully_parallel.FullyParallelLoadStrategyWrapper(strategy, dist.group.WORLD)
    if ours:
        common = dist_checkpointing.load_common_state_dict(str(folder))
        stream_shards.request_own_streams(template, common)
        stream_shards.keep_own_streams_unshared(strategy, template)
    state = dist_checkpointing.load(template, str(folder), strategy, strict=strict)
    (entry,) = loaded = state["rng_state"]
    if ours:
        entry = rank_streams.own_rank_streams(entry, loaded, template, dist.group.WORLD, state)
    return whose(entry)


def load_all_objects(folder):
    """As a script does that knows nothing of the job."""
    from megatron.core.dist_checkpointing import serialization

    template = serialization.load_sharded_metadata(str(folder))
    for each in template.values():
        each.replica_id = dist.get_rank()
    loaded = serialization.load(template, str(folder))
    return sorted(whose(*loaded[key]) for key in template if key.startswith("rng_state"))


def everything():
    from megatron_ckpt_fix.runtime.exact import object_grids, rank_streams

    found, rank = {}, dist.get_rank()
    scratch = Path(from_every_rank(tempfile.mkdtemp(dir=os.environ["SCRATCH"]))[0])
    with gathers_of_streams() as sent:
        save(new := scratch / "new")
        found["ours"] = [load(new, strict=each) for each in STRICT.split()]
        found["stock"] = [load(new, ours=False, strict=each) for each in STRICT.split()]
    found["sent"] = len(sent)
    with gathers_of_streams() as sent:
        found["parallel"] = load(new, parallel=True)
    found["sent in parallel"] = [whose(entry) for each in sent for (entry,) in each.values()]
    found["sample"] = load(SAMPLE)
    found["all objects"] = load_all_objects(new)
    found["grid"] = list(object_grids.broadcast_stored_shape(new, "rng_state"))

    save(old := scratch / "old", keep="add_rank_streams")
    found["earlier tree"] = load(old)

    rank_streams.keep_rank_streams(local := of_the_loop(streams(rank)), dist.group.WORLD)
    with mock.patch.object(rank_streams.log, "warn") as warn:
        found["local"] = whose(rank_streams.own_rank_streams(*local.data, local.data, None, None))
        found["warned of local"] = warn.called
        unasked = streams(0) | {KEY: {"version": 2, "world_size": 2, "sharded": True}}
        rank_streams.own_rank_streams(unasked, [unasked], None, None)
        found["warning"] = warn.call_args.args[0]

    for name, more in (("legacy", {}), ("unknown class", {"part": Fraction(rank)})):
        rank_streams.keep_rank_streams(entries := [streams(rank) | more], dist.group.WORLD)
        (stored,) = from_every_rank(entries)[0]
        kinds = {r: type(each).__name__ for r, each in stored[KEY]["differences"].items()}
        found[name] = whose(rank_streams.own_rank_streams(stored, [stored], None, None)), kinds
    stored = torch.load(SAMPLE.with_name("streams-gathered-v2.pt"), weights_only=False)
    found["legacy sample"] = whose(rank_streams.own_rank_streams(stored, [stored], None, None))
    return from_every_rank(found)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What the two ranks found, alike on stock megatron-core and with the other fixes."""
    with in_job(__name__, ranks=2, SCRATCH=str(tmp_path_factory.mktemp("streams"))) as jobs:
        stock, fixed = jobs["everything"]
    assert stock == fixed and not isinstance(fixed, str), (stock, fixed)
    return {name: [each[name] for each in fixed] for name in fixed[0]}


def test_each_rank_writes_and_reads_its_own_under_every_strictness(seen):
    assert seen["ours"] == [[0] * 6, [1] * 6]
    assert seen["sent"] == [0, 0]


def test_stock_loads_the_first_ranks_under_every_strictness(seen):
    assert seen["stock"] == [[0] * 6] * 2


def test_a_script_can_load_every_object_that_the_index_lists(seen):
    assert seen["all objects"] == [[0, 0, 1]] * 2


def test_the_stored_grid_is_the_loops_own(seen):
    assert seen["grid"] == [[1, 1]] * 2


def test_a_fully_parallel_load_shares_only_the_entry_that_it_shares_on_stock(seen):
    assert (seen["parallel"], seen["sent in parallel"]) == ([0, 1], [[0], []])


def test_a_local_checkpoint_holds_the_ranks_own(seen):
    assert (seen["local"], seen["warned of local"]) == ([0, 1], [False, False])


def test_a_gathered_record_holds_only_what_differs_and_as_bytes_where_it_can(seen):
    assert seen["legacy"] == [[rank, {"1": "bytes"}] for rank in (0, 1)]
    assert seen["unknown class"] == [[rank, {"1": "dict"}] for rank in (0, 1)]


def test_the_lines_of_an_earlier_release_keep_working_or_warn(seen):
    assert seen["earlier tree"] == [0, 1]
    assert all("the loop did not load it" in each for each in seen["warning"])


def test_the_samples_of_version_2_still_open(seen):
    assert seen["sample"] == seen["legacy sample"] == [0, 1]
