"""What a save and its guard do on each of two ranks, counted beside stock."""

import collections
import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from expectations import at_least
from support import in_job
from test_saved_folder import new_folder, of_all_ranks, on_rank_0

from megatron_ckpt_fix.runtime import collectives
from megatron_ckpt_fix.runtime.parcels import Parcel, reduce_to_rank_0

pytestmark = [pytest.mark.release, pytest.mark.job]
GATHERS = "gather", "gather_object", "scatter", "scatter_object_list", "send", "isend"
COLLECTIVES = (
    *GATHERS,
    *("all_gather", "all_gather_object", "all_reduce", "barrier", "reduce"),
    *("broadcast", "broadcast_object_list"),
)


@contextlib.contextmanager
def counting():
    """The collectives by name, and the files that are renamed or read, by name too."""
    seen = {"collectives": collections.Counter(), "renamed": [], "read": [], "unpickled": 0}
    is_on = [True]

    def counted(name, real):
        return lambda *args, **options: (
            seen["collectives"].update([name]),
            real(*args, **options),
        )[1]

    def audit(event, arguments):
        if is_on and event == "os.rename":
            seen["renamed"].append(Path(arguments[1]).name)
        elif is_on and event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            seen["read"].append(Path(str(arguments[0])).name)
        elif is_on and event == "pickle.find_class":
            seen["unpickled"] += arguments[1] == "Metadata"

    sys.addaudithook(audit)
    with mock.patch.multiple(dist, **{n: counted(n, getattr(dist, n)) for n in COLLECTIVES}):
        yield seen
    is_on.clear()


def trained():
    from megatron_ckpt_fix.selftest.job import Job
    from megatron_ckpt_fix.selftest.scenarios import Scenario

    job = Job(Scenario("test", "fused", dp=2), seed=1)
    job.train_step(1)
    return job


def saves():
    import toy

    from megatron_ckpt_fix.selftest import saving

    job, folder, found = trained(), new_folder(), {}
    for case in ("first", "second"):
        with counting() as seen:
            saving.save(job, folder)
        found[case] = of_all_ranks(seen)
    folder = new_folder()
    with counting() as seen:
        toy.save(folder, toy.OLD, "async")
    return found | {"asynchronous": of_all_ranks(seen)}


def first_steps():
    from megatron_ckpt_fix.selftest import saving

    job, folder, found = trained(), new_folder(), {}
    saving.save(job, folder)
    for case in ("with a record", "without"):
        saving.load(job, folder)
        with counting() as seen:
            job.train_step(2)
        found[case] = seen["collectives"]
        on_rank_0(lambda: (folder / "ckpt_guard.json").unlink(missing_ok=True))
    return found


def parcels_in_several_reduces():
    parcel = Parcel(b"the same on both ranks", [dist.get_rank() + 1, 2**63] * 4)
    with mock.patch.object(collectives, "_MOST_AT_ONCE", 3), counting() as seen:
        deliveries = reduce_to_rank_0([parcel, Parcel.of(dist.get_rank())])
    if deliveries:
        (summed,), each = deliveries[0].parcels, deliveries[1].value_of_each_rank()
        return summed.label.decode(), summed.numbers.tolist(), each, seen["collectives"]["reduce"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory, resiliency, transformer_engine):
    scratch = str(tmp_path_factory.mktemp("folders"))
    with in_job(__name__, ranks=2, path=[*resiliency, transformer_engine], SCRATCH=scratch) as jobs:
        yield jobs


def added(stock, fixed):
    return collections.Counter(fixed) - collections.Counter(stock)


def shards(names):
    return sorted({name[:4] for name in names if name.endswith(".distcp")})


@pytest.mark.parametrize(("case", "most"), [("first", 4), ("asynchronous", 4), ("second", 7)])
def test_a_save_adds_few_collectives_and_no_gather(seen, case, most, release):
    if not at_least(release, "0.14.0"):
        pytest.skip("this release needs more, to share its errors and its optimizers' settings")
    for stock, fixed in zip(*(each[case] for each in seen["saves"]), strict=True):
        more = added(stock["collectives"], fixed["collectives"])
        assert 0 < more.total() <= most and not more.keys() & GATHERS, more


@pytest.mark.parametrize("case", ["first", "asynchronous"])
def test_a_first_save_renames_no_shard(seen, case):
    on_rank_0, on_rank_1 = (each["renamed"] for each in seen["saves"][1][case])
    assert on_rank_0.count("metadata.json") and not shards(on_rank_0 + on_rank_1)


def test_each_rank_reads_and_moves_only_its_own_shards(seen):
    for rank, found in enumerate(seen["saves"][1]["second"]):
        assert shards(found["renamed"]) == shards(found["read"]) == [f"__{rank}_"]


@pytest.mark.parametrize("case", ["first", "second", "asynchronous"])
def test_the_commit_does_not_unpickle_the_index(seen, case):
    stock, fixed = ([rank["unpickled"] for rank in each[case]] for each in seen["saves"])
    assert fixed == stock


def test_the_guard_never_gathers_and_sends_nothing_without_a_record(seen):
    stock, fixed = seen["first_steps"]
    assert {case: added(stock[case], fixed[case]) for case in fixed} == {
        "with a record": {"all_reduce": 2, "reduce": 1, "broadcast_object_list": 1},
        "without": {"all_reduce": 1, "broadcast_object_list": 1},
    }


def test_a_large_buffer_goes_through_the_device_in_parts(seen):
    *delivered, reduces = seen["parcels_in_several_reduces"][1]
    assert delivered == ["the same on both ranks", [3, 0] * 4, [0, 1]] and reduces == 5
