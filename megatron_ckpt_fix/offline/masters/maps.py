"""The maps of a checkpoint's `dp_reshardable` buckets: those that it has, or else inferred ones."""

from ...runtime.disk.layout_map import ShardMap, bucket_keys
from ..reader.checkpoint import Checkpoint
from ..reader.saved_maps import usable_maps
from ..workers import Team
from .inference import NotInferred, infer_maps


def maps_of(checkpoint: Checkpoint, team: Team) -> list[ShardMap]:
    """One for each shard that has buckets, or else it raises `NotInferred`. Every rank calls it.

    It also infers them if the saved ones have a flaw, which `usable_maps` tells.
    """
    saved = team.on_every_rank(lambda: usable_maps(checkpoint))
    if saved.maps or not bucket_keys(checkpoint.tensors):
        return saved.maps
    try:
        return infer_maps(checkpoint, team)
    except NotInferred as refusal:
        raise NotInferred(checkpoint, refusal.cause, saved.flaw) from None
