"""Each rank's random streams as a shard of its own in a `torch_dist` checkpoint.

The shards have the key of the loop's entry, in a grid of one axis. A strict load on stock compares
only keys, so it finds none left over. A note in the common state says that they are there.
"""

import copy
import math
from typing import Any

import numpy
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

from ..collectives import size

KEY = "ckpt_fix_rank_streams"  # Of the record in the loop's entry.
_NOTE = "ckpt_fix_rng_shards"  # Of its copy in the common state.
OWN = "ckpt_fix_own_streams"  # Of the shard in a state dict. It is not stored.
VERSION = 2


def new_record() -> dict[str, Any]:
    return {"version": VERSION, "world_size": size()}


def fills_the_job(shared: Any, replicas: int) -> bool:
    """Whether the loop's entries and their replicas are all the ranks, as in one model's job."""
    return _has_numbered_replicas(shared) and math.prod(shared.global_shape) * replicas == size()


def add_own_streams(state: dict[str, Any]) -> None:
    """Just before a `torch_dist` save."""
    shared: Any = state.get("rng_state")
    if not _has_numbered_replicas(shared) or shared.data[0].get(KEY) != new_record():
        return
    entry = shared.data[0]
    own = {name: value for name, value in entry.items() if name != KEY}
    _add_shard(state, [own])
    state[_NOTE] = entry[KEY] = _sharded_record()


def request_own_streams(template: dict[str, Any], common: dict[str, Any] | None) -> None:
    shared = template.get("rng_state")
    if _has_numbered_replicas(shared) and (common or {}).get(_NOTE) == _sharded_record():
        _add_shard(template, None)


def keep_own_streams_unshared(strategy: Any, template: dict[str, Any]) -> None:
    """A fully parallel load sends each object to every rank, so this one is read behind its back.

    It joins the first read of the inner strategy, which spares another read of the index.
    """
    if OWN not in template or not hasattr(strategy, "base_strategy"):
        return
    request, inner = template[OWN], strategy.base_strategy
    own: list[Any] = []

    def load(requests: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        strategy.base_strategy = inner
        loaded = inner.load(requests | {OWN: request}, *args, **kwargs)
        own.extend(loaded.pop(OWN))
        return loaded

    template[OWN] = LocalNonpersistentObject(own)
    strategy.base_strategy = copy.copy(inner)
    strategy.base_strategy.load = load


def _sharded_record() -> dict[str, Any]:
    return new_record() | {"sharded": True}


def _has_numbered_replicas(shared: Any) -> bool:
    """It has a shard for each pipeline and tensor rank, and the data-parallel rank as replica."""
    return (
        isinstance(shared, ShardedObject)
        and len(shared.global_shape) == 2
        and isinstance(shared.replica_id, int)
    )


def _add_shard(state: dict[str, Any], data: Any) -> None:
    """Numbered by place in the layout, so that another order of ranks keeps the streams there.

    Megatron wants as many shards of a key as the first one's grid has cells. So ours come first,
    in the index too, and their grid has a spare cell for each of the loop's entries.
    """
    shared = state.pop("rng_state")
    entries = math.prod(shared.global_shape)
    place = int(numpy.ravel_multi_index(shared.global_offset, shared.global_shape))
    number = shared.replica_id * entries + place
    state[OWN] = ShardedObject(shared.key, data, (size() + entries,), (number,))
    state["rng_state"] = shared
