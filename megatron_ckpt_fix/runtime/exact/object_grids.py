"""The grid of shards in which a checkpoint holds an object that belongs to ranks."""

from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import torch as torch_strategy

from .. import log
from ..collectives import broadcast_from_rank_0
from ..paths import AnyPath

_RANDOM = "rng_state"  # A multimodal model's modules have other keys, and grids of their own.


def broadcast_stored_shape(checkpoint: AnyPath, key: str) -> tuple[int, ...]:
    """Empty if it has no such object. Only rank 0 reads the index."""

    def read() -> tuple[int, ...]:
        index = torch_strategy._get_filesystem_reader(checkpoint).read_metadata()
        shards = (each for each in index.state_dict_metadata if each.startswith(f"{key}/"))
        # The loop's own grid has more axes than the one that `stream_shards` adds.
        found = max(shards, key=lambda each: each.count("."), default="")
        return ShardedObject.empty_from_unique_key(found).global_shape if found else ()

    return broadcast_from_rank_0(read)


def random_state_is_of_other_ranks(request: Any, saved_model: Any, checkpoint: AnyPath) -> bool:
    """For a load with the saved tensor- and pipeline-parallel sizes. Every rank must call it."""
    if getattr(request, "key", None) != _RANDOM:
        return False
    # Only with expert parallelism is there a shard for each data-parallel rank.
    if len(request.global_shape) == 2 and (saved_model.get("expert_model_parallel_size") or 1) == 1:
        return False
    if broadcast_stored_shape(checkpoint, _RANDOM) in ((), tuple(request.global_shape)):
        return False
    log.log_note(
        "the random state was saved with another expert- or data-parallel size, so it is not "
        "restored, and each rank starts from the configured seed"
    )
    return True
