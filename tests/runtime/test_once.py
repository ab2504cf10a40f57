"""Work that is done once for the job, on real ranks."""

import time
from unittest import mock

import pytest
import torch.distributed as dist
from plain_jobs import on_ranks

from megatron_ckpt_fix.runtime import once
from megatron_ckpt_fix.runtime.once import once_for_the_job


def shared(key, offset=0):
    return once_for_the_job(key, lambda: dist.get_rank() + offset)


def after(name):
    """Orders the ranks without a collective."""
    dist.distributed_c10d._get_default_store().wait([name])


def announce(name):
    dist.distributed_c10d._get_default_store().set(name, "")


def test_a_result_serves_each_rank_once_and_only_until_the_next_collective():
    def work():
        if dist.get_rank() == 0:
            found = [shared("a"), shared("a", 10), shared("left over")]
            announce("done")
        else:
            after("done")
            found = [shared("a"), shared("a"), shared("a")]
        dist.barrier()
        return [*found, shared("left over", 20) if dist.get_rank() else None]

    assert on_ranks(2, work) == [[0, 10, 0, None], [0, 10, 1, 21]]


def test_a_rank_does_it_itself_if_the_first_fails_or_stalls_or_the_store_is_gone():
    def fail():
        announce("failing")
        time.sleep(0.05)
        raise OSError("only here")

    def stall():
        announce("stalling")
        after("given up")

    def work():
        if dist.get_rank() == 0:
            with pytest.raises(OSError, match="only here"):
                once_for_the_job("fails", fail)
            return once_for_the_job("stalls", stall)
        after("failing")
        found = [shared("fails")]
        after("stalling")
        with mock.patch.object(once, "PATIENCE", 0.01):
            found.append(shared("stalls"))
        announce("given up")
        with mock.patch.object(dist.distributed_c10d, "_get_default_store") as store:
            store().add.side_effect = dist.DistNetworkError
            return [*found, shared("no store")]

    assert on_ranks(2, work) == [None, [1, 1, 1]]
    assert once_for_the_job("no process group", lambda: 7) == 7
