"""Which rank wrote which file of a checkpoint."""

import os

from ..collectives import broadcast_from_rank_0, rank
from ..paths import SHARD, AnyPath


def scatter_file_names(folder: AnyPath) -> list[str]:
    """The shards that this rank wrote, and on rank 0 the other files. Only rank 0 lists them."""
    names = broadcast_from_rank_0(lambda: sorted(os.listdir(folder)))
    writers = (int(shard[1]) if shard else 0 for shard in map(SHARD.search, names))
    return [name for name, writer in zip(names, writers, strict=True) if writer == rank()]
