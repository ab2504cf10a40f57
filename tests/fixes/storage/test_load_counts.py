"""What a load opens and reads on each of two ranks, and what only one of them does."""

import collections
import contextlib
import decimal
import fractions
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from support import TESTS
from test_loading import copied, new_folder, of_all_ranks, on_rank_0, saved

from megatron_ckpt_fix import status

pytestmark = [pytest.mark.release, pytest.mark.job]
WAY_OUT = "MEGATRON_CKPT_FIX_DISABLE="
_on_open = []


@contextlib.contextmanager
def counting(folder):
    """What this rank opens and renames there, and how many bytes it reads in all."""
    counts, is_on = collections.Counter(), True

    def audit(event, arguments):
        if is_on and event in ("open", "os.rename") and f"{folder}/" in str(arguments[0]):
            counts[os.path.relpath(arguments[0], folder) if event == "open" else "renames"] += 1
            time.sleep(0.05 if event == "os.rename" else 0)  # So that the other rank catches up.

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    sys.addaudithook(audit)
    before = bytes_read()
    yield counts
    counts["bytes"], is_on = bytes_read() - before, False


def what_a_load_reads():
    """Of a folder that was loaded and saved over. A step asks for the keys, as some fixes do."""
    import toy
    from megatron.core.dist_checkpointing import serialization

    from megatron_ckpt_fix.runtime.storage import indexed_folder

    folder, original = saved(toy.OLD), serialization.extract_sharded_base

    def extract(*arguments):
        serialization.load_sharded_metadata(str(folder))
        return original(*arguments)

    with mock.patch.object(serialization, "extract_sharded_base", extract):
        assert toy.outcome(folder, strict="log_all") == "old"
        dist.barrier()
        toy.save(folder, toy.NEW)
        with (
            mock.patch.object(indexed_folder, "Unpickler", wraps=indexed_folder.Unpickler) as spy,
            counting(folder) as counts,
        ):
            assert toy.outcome(folder, strict="log_all") == "new"
    opened = sum((folder / name).stat().st_size for name in counts if name != "bytes")
    return of_all_ranks((counts, spy.call_count, opened))


def work_that_all_ranks_come_upon():
    import toy
    from megatron.core.dist_checkpointing import check_is_distributed_checkpoint
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    def counted(folder, work):
        with counting(folder) as counts:
            result = work()
        return of_all_ranks((counts, result))

    def odd(value):
        return {"odd": ShardedObject("odd", value, (2,), (dist.get_rank(),))}

    if status()["checkpoint-read-unchecked"] == "disabled":
        return None
    cut_off, run, untrusted = copied(TESTS / "samples/interrupted-v1"), new_folder(), new_folder()
    found = {"journal": counted(cut_off, lambda: check_is_distributed_checkpoint(cut_off))}
    ancestor, newest = run / "iter_0000001", run / "iter_0000002"
    toy.save(ancestor, toy.OLD)
    toy.save(newest, toy.NEW)
    for case, folder in (("damage", newest), ("more damage", ancestor)):
        on_rank_0(lambda folder=folder: [os.truncate(each, 9) for each in folder.glob("*.distcp")])
        found[case] = counted(ancestor, lambda: toy.outcome(newest))
    value = fractions.Fraction(1, 3) if dist.get_rank() else decimal.Decimal(3)
    toy.save(untrusted, toy.NEW, extra=odd(value))
    found["classes"] = counted(untrusted, lambda: toy.outcome(untrusted, extra=odd(None)))
    return found


def test_a_load_opens_each_file_once(seen):
    for (stock, _, _), (counts, unpickled, size) in zip(*seen["what_a_load_reads"], strict=True):
        # Megatron's own code goes on opening this one.
        opens = counts | {"metadata.json": counts["metadata.json"] - stock["metadata.json"]}
        assert opens.pop("bytes") <= size + 4096
        assert {"metadata.json", "ckpt_fix.json", ".metadata"} < opens.keys()
        # Later releases keep the common state in a shard, and read that in a step of its own.
        repeated = {name: count for name, count in opens.items() if count != 1}
        assert not repeated or (
            "common.pt" not in opens and repeated in ({"__0_0.distcp": 2}, {"__0_1.distcp": 2})
        )
        assert unpickled == 1


def test_one_rank_finishes_an_interrupted_save(seen):
    counts, results = zip(*seen["work_that_all_ranks_come_upon"][1]["journal"], strict=True)
    assert sorted(each.get("renames", 0) > 0 for each in counts) == [False, True] and all(results)


def test_one_rank_reads_the_ancestor_and_does_so_at_each_refusal(seen):
    found = seen["work_that_all_ranks_come_upon"][1]
    for case, is_named in (("damage", True), ("more damage", False)):
        counts, errors = zip(*found[case], strict=True)
        assert sorted(len(each.keys() - {"bytes"}) > 0 for each in counts) == [False, True]
        assert [error.endswith("iter_0000001") for error in errors] == [is_named] * 2, errors


def test_one_rank_looks_for_the_other_unknown_classes(seen):
    counts, errors = zip(*seen["work_that_all_ranks_come_upon"][1]["classes"], strict=True)
    assert abs(counts[0][".metadata"] - counts[1][".metadata"]) == 1
    assert all("ALLOW=decimal.Decimal,fractions.Fraction" in error for error in errors), errors
