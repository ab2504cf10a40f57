"""The maps of a checkpoint's `dp_reshardable` buckets: those that it has, or else inferred ones."""

from collections import defaultdict

from ...runtime.disk import layout_map
from ...runtime.disk.atlas import owner_of
from ...runtime.disk.layout_map import BucketId, ShardMap, bucket_keys
from ...runtime.errors import Damaged
from ...runtime.paths import INDEX
from .. import limits
from ..reader.checkpoint import Checkpoint
from ..workers import Team
from .inference import infer_maps


def maps_of(checkpoint: Checkpoint, team: Team) -> list[ShardMap]:
    """One for each shard that has buckets, or else it raises `NotInferred`. Every rank calls it."""
    maps = team.on_every_rank(lambda: saved_maps(checkpoint))
    return infer_maps(checkpoint, team) if unmapped_shards(checkpoint, maps) else maps


def saved_maps(checkpoint: Checkpoint) -> list[ShardMap]:
    """Raises `Damaged` if a listed one is missing, changed, or at odds with the index."""
    names = layout_map.names_in(checkpoint.stored)
    stored: dict[str, dict[BucketId, set[tuple[int, ...]]]] = defaultdict(lambda: defaultdict(set))
    for parts, key in bucket_keys(checkpoint.tensors if names else ()).items():
        stored[parts.shard][parts.bucket].add(checkpoint.tensors[key].shape)
    maps: list[ShardMap] = []
    shapes: dict[tuple[str, str], tuple[int, ...]] = {}
    for name in names:
        path = checkpoint.folder / name
        limits.check_file_size(path, limits.TEXT_BYTES)
        shard = layout_map.read(checkpoint.stored, name)
        if layout_map.file_name(shard.shard) != name:
            raise Damaged(f"{path} is damaged: it is the map of another shard")
        if {at: {(size,)} for at, size in shard.buckets.items() if size} != stored[shard.shard]:
            raise Damaged(f"{path} describes other buckets than {INDEX} lists")
        for key, shape in shard.shapes.items():
            weights = checkpoint.tensors.get(key)  # verl saves the model in another folder.
            first = shapes.setdefault((owner_of(shard.shard), key), shape)
            if (known := weights.shape if weights else first) != shape:
                raise Damaged(
                    f"{path} gives {key} the shape {list(shape)}, but it has {list(known)}"
                )
        maps.append(shard)
    return maps


def unmapped_shards(checkpoint: Checkpoint, maps: list[ShardMap]) -> set[str]:
    return {parts.shard for parts in bucket_keys(checkpoint.tensors)} - {m.shard for m in maps}
