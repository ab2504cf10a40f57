"""What rank 0 makes of the snapshots of several ranks."""

from benchmarks.simulated_ranks import Ranks
from megatron_ckpt_fix.runtime.guard.merging import merge
from megatron_ckpt_fix.runtime.guard.packing import pack
from megatron_ckpt_fix.runtime.parcels import reduce_to_rank_0


def delivered(parcels_of, size):
    """Also gives the number of bytes in the table and in the buffer."""
    ranks = Ranks(size)

    def send():
        return reduce_to_rank_0(parcels_of(ranks.rank))

    with ranks.installed():
        for _ in range(2 if size > 1 else 0):
            ranks.advance(send)
        return ranks.play(0, send), [each.nbytes for each in ranks.results]


def merged(snapshots):
    return merge(delivered(lambda rank: pack(snapshots[rank]), len(snapshots))[0])
