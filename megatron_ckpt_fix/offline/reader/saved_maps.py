"""The maps of `dp_reshardable` buckets that a save with the fixes has left in the folder."""

from collections import defaultdict
from typing import NamedTuple

from ...runtime.disk import layout_map
from ...runtime.disk.layout_map import BucketId, ShardMap, bucket_keys
from ...runtime.errors import CheckpointFixError, Damaged, is_proven_damage
from ...runtime.paths import INDEX
from .. import limits
from .checkpoint import Checkpoint


class Saved(NamedTuple):
    maps: list[ShardMap]  # Empty unless each shard with buckets has a sound one.
    flaw: str = ""  # Why those that the sidecar lists cannot be used.
    is_damaged: bool = False  # Otherwise the flaw may be a read error, or a newer format.


def usable_maps(checkpoint: Checkpoint) -> Saved:
    """A flaw is not raised, since the checkpoint still resumes on the layout that saved it."""
    try:
        maps = saved_maps(checkpoint)
    except (CheckpointFixError, OSError) as error:
        return Saved([], str(error), is_proven_damage(error))
    shards = {parts.shard for parts in bucket_keys(checkpoint.tensors if maps else ())}
    return Saved(maps if shards <= {each.shard for each in maps} else [])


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
        optimizer = shard.shard.rpartition(".")[0]
        for key, shape in shard.shapes.items():
            weights = checkpoint.tensors.get(key)  # verl saves the model in another folder.
            first = shapes.setdefault((optimizer, key), shape)
            if (known := weights.shape if weights else first) != shape:
                raise Damaged(
                    f"{path} gives {key} the shape {list(shape)}, but it has {list(known)}"
                )
        maps.append(shard)
    return maps
