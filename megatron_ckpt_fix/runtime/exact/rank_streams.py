"""Gives every data-parallel rank its own random streams back, where a loop saves one entry.

A record under a key of that entry, which stock never reads, says where they are:

- With "sharded", each rank has a shard of its own. See `stream_shards`.
- With "differences", the record holds them all, since only one rank writes the file.
- With neither, the entry is the rank's own, as in a local checkpoint.
"""

import io
import pickle
from typing import Any

import numpy
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from .. import kinds, log
from ..collectives import rank, size
from ..errors import require_version
from .stream_shards import KEY, OWN, VERSION, fills_the_job, new_record

_ACCEPT = "MEGATRON_CKPT_FIX_DISABLE=rng-not-saved-per-dp-rank"


def keep_rank_streams(rng_state: Any, group: Any) -> None:
    """Extends what `get_rng_state` gave for a save. Every rank of the group must call it."""
    replicas = _replicas(group)
    if replicas is None or not fills_the_job(rng_state, size(replicas)):
        add_rank_streams(rng_state, group)
    elif len(rng_state.data) == 1:
        rng_state.data[0][KEY] = new_record()


def add_rank_streams(rng_state: Any, group: Any) -> None:
    """Likewise, but it always gathers them."""
    group = _replicas(group)
    # A dict is for `fsdp_dtensor`, which loads no key that the template lacks.
    if group is None or _has_rank_axis(rng_state) or isinstance(rng_state, dict):
        return
    entry, *others = getattr(rng_state, "data", rng_state)
    if others:  # `data_parallel_random_init` has gathered them already.
        return
    received = [dict(entry)]
    dist.broadcast_object_list(received, dist.get_global_rank(group, 0), group)
    (first,) = received
    changed = {name: value for name, value in entry.items() if not _same(value, first[name])}
    gathered: list[Any] = [None] * size(group)
    dist.all_gather_object(gathered, (rank(), _packed(changed)) if changed else None, group=group)
    entry[KEY] = new_record() | {"first": first, "differences": dict(filter(None, gathered))}


def own_rank_streams(
    chosen: dict[str, Any], loaded: Any, template: Any, group: Any, state: Any = None
) -> Any:
    """This rank's streams, where the loop has `chosen` one of the entries that it `loaded`."""
    record = chosen.get(KEY)
    if record is None:
        entries = next(iter(loaded.values())) if isinstance(loaded, dict) else loaded
        per_rank = len(entries) > 1 or _has_rank_axis((template or {}).get("rng_state"))
        if not per_rank and _replicas(group) is not None:
            log.warn(
                "this checkpoint holds the random state of the first data-parallel rank only, and "
                "every rank resumes with it. If their states differed, the resume is not exact. "
                "Checkpoints saved with the fixes as torch_dist or torch hold every rank's. "
                f"Accept this one with {_ACCEPT}",
                kinds.STATE,
            )
        return chosen
    if record["version"] != 1:
        advice = f", or give every rank the first one's state, as stock does, with {_ACCEPT}"
        require_version(record["version"], VERSION, "this checkpoint's random state", advice=advice)
    if record["world_size"] != size():
        log.warn(
            f"this checkpoint holds the random states of {record['world_size']} ranks, and the job "
            f"has {size()}, so they cannot each get their own. For an exact resume use as many "
            f"ranks as before; or accept it with {_ACCEPT}",
            kinds.LAYOUT,
        )
        return chosen
    if "differences" in record:
        return record["first"] | _unpacked(record["differences"].get(rank(), {}))
    if own := (state or {}).get(OWN):
        return own[0]
    if "sharded" in record:
        log.warn(
            "this checkpoint holds each rank's random state, but the loop did not load it, so "
            "every data-parallel rank resumes with the first one's. If this is a tree that an "
            f"earlier release patched, patch a stock one anew; or accept it with {_ACCEPT}",
            kinds.STATE,
        )
    return chosen


def _packed(streams: dict[str, Any]) -> Any:
    """As bytes, which the other ranks need not unpickle, if torch will trust what they hold."""
    if isinstance(of_numpy := streams.get("np_rng_state"), tuple):
        kind, words, *rest = of_numpy  # An array's pickle is trusted only under the same numpy.
        streams = streams | {"np_rng_state": (kind, list(map(int, words)), *rest)}
    torch.save(streams, buffer := io.BytesIO())
    try:
        _unpacked(buffer.getvalue())
    except pickle.UnpicklingError:
        return streams
    return buffer.getvalue()


def _unpacked(streams: Any) -> Any:
    if isinstance(streams, bytes):
        return torch.load(io.BytesIO(streams), weights_only=True)
    return streams


def _replicas(group: Any) -> Any:
    """The ranks that share one saved entry, or None if this rank is alone."""
    if not dist.is_initialized():  # As in the tools that convert checkpoints.
        return None
    if group is None and parallel_state.model_parallel_is_initialized():
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return group if group is not None and dist.get_world_size(group) > 1 else None


def _has_rank_axis(rng_state: Any) -> bool:
    """Later releases shard it by data-parallel rank, beside pipeline and tensor rank."""
    return len(getattr(rng_state, "global_shape", ())) > 2


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Generator):
        return _same(one.get_state(), other.get_state())
    if isinstance(one, torch.Tensor):  # numpy would make its storage unresizable.
        return isinstance(other, torch.Tensor) and torch.equal(one.cpu(), other.cpu())
    return bool(numpy.array_equal(one, other) if hasattr(one, "shape") else one == other)
