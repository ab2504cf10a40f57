"""What rank 0 makes of the snapshots of several ranks, which are played one after another."""

from unittest import mock

import numpy

from megatron_ckpt_fix.runtime import parcels
from megatron_ckpt_fix.runtime.guard import packing
from megatron_ckpt_fix.runtime.guard.merging import merge


def delivered(snapshots):
    """Also gives the size of the buffer. Each round of all ranks completes one more collective."""
    results, given = [], []

    def play(rank):
        known = iter(results)

        def collective(numbers):
            if (result := next(known, None)) is None:
                given.append(numbers)
                raise InterruptedError
            return result

        stand_ins = {"all_reduce_sum": collective, "reduce_sum_to_rank_0": collective}
        with (
            mock.patch.multiple(parcels, rank=lambda: rank, size=snapshots.__len__, **stand_ins),
            mock.patch.object(packing, "rank", lambda: rank),
        ):
            try:
                return parcels.reduce_to_rank_0(packing.pack(snapshots[rank]))
            except InterruptedError:
                return None

    for _ in range(2):
        for rank in range(len(snapshots)):
            play(rank)
        results.append(numpy.sum(given, axis=0))
        given.clear()
    return play(0), results[1].nbytes


def merged(snapshots):
    return merge(delivered(snapshots)[0])
