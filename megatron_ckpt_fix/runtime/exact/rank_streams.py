"""Carries every data-parallel rank's random streams in the one entry that a loop saves.

They go under a key of that entry which stock never reads. So they are written and published with
the checkpoint, whether the save is asynchronous, remote or local to a node.
"""

from typing import Any

import numpy
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from .. import kinds, log
from ..errors import require_version

_KEY = "ckpt_fix_rank_streams"
_VERSION = 1
_ACCEPT = "MEGATRON_CKPT_FIX_DISABLE=rng-not-saved-per-dp-rank"


def add_rank_streams(rng_state: Any, group: Any) -> None:
    """Extends what `get_rng_state` gave for a save. Every rank of the group must call it."""
    group = _replicas(group)
    # A dict is for `fsdp_dtensor`, which loads no key that the template lacks.
    if group is None or _has_rank_axis(rng_state) or isinstance(rng_state, dict):
        return
    entry, *others = getattr(rng_state, "data", rng_state)
    if others:  # `data_parallel_random_init` has gathered them already.
        return
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank(), entry), group=group)
    _, first = gathered[0]
    entry[_KEY] = {
        "version": _VERSION,
        "world_size": dist.get_world_size(),
        "first": first,
        "differences": {
            rank: {name: value for name, value in own.items() if not _same(value, first[name])}
            for rank, own in gathered
        },
    }


def own_rank_streams(chosen: dict[str, Any], loaded: Any, template: Any, group: Any) -> Any:
    """This rank's streams, where the loop has `chosen` one of the entries that it `loaded`."""
    record = chosen.get(_KEY)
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
    advice = f", or give every rank the first one's state, as stock does, with {_ACCEPT}"
    require_version(record["version"], _VERSION, "this checkpoint's random state", advice=advice)
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if record["world_size"] != world_size:
        log.warn(
            f"this checkpoint holds the random states of {record['world_size']} ranks, and the job "
            f"has {world_size}, so they cannot each get their own. For an exact resume use as many "
            f"ranks as before; or accept it with {_ACCEPT}",
            kinds.LAYOUT,
        )
        return chosen
    # A rank is missing only if the ranks were laid out in another order.
    return record["first"] | record["differences"].get(dist.get_rank(), {})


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
