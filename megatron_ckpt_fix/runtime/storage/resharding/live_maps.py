"""The map of a live optimizer's buckets, found through the state dict that it has made."""

import os
import re
import weakref
from typing import Any, NamedTuple

import torch

from ... import kinds
from ...disk.boxes import Box
from ...disk.layout_map import FORMAT, BucketId, Run, ShardMap, Unplaced, parse_key
from ...log import log_warning
from ...trees import OF_MEGATRON, leaves
from .model_entries import Entry, entries_in, entries_of, pieces_of

State = dict[Any, Any]
_GATED = re.compile(r"linear_fc1\.(weight|bias)")
_OF_ALL = "tensor_model", "pipeline_model", "virtual_pipeline_model"
_OF_EXPERTS = "expert_model", "expert_tensor"


class _Origin(NamedTuple):
    optimizer: Any
    entries: dict[int, list[Entry]]  # By a parameter's id.


# Not on the entries themselves, which a local checkpoint pickles.
_origins: dict[int, _Origin] = {}
_warned: set[str] = set()


def note_buckets(optimizer: Any, state: State, model_state: Any) -> None:
    """Most ranks never need the map, so this only keeps what it would be made from."""
    settings = state.get("optimizer")
    if state["param_state_sharding_type"] != FORMAT or not hasattr(settings, "replica_id"):
        return
    buffers = getattr(optimizer, "buffers", ())
    params = (param for buffer in buffers for param in getattr(buffer, "param_index_map", ()))
    entries = entries_of(params, model_state)
    _origins[id(settings)] = _Origin(optimizer, entries)
    weakref.finalize(settings, _origins.pop, id(settings)).atexit = False


def parts_in(state: Any) -> list[State]:
    """The state dict of each optimizer that `note_buckets` has seen."""

    def is_part(node: Any) -> bool:
        return isinstance(node, dict) and id(node.get("optimizer")) in _origins

    found = leaves(state, OF_MEGATRON, is_part) if _origins else ()
    return [node for _, node in found if is_part(node)]


def map_of(part: State) -> ShardMap | None:
    """None for a fork's optimizer that is built in another way. Its saves and loads are stock's."""
    try:
        return _describe(part)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if (reason := repr(error)) not in _warned:
            _warned.add(reason)
            log_warning(
                f"the buckets of this optimizer are not laid out as Megatron's are ({reason}), so "
                f"its {FORMAT} state resumes only on the layout that saved it",
                kinds.STORAGE,
            )
        return None


def _describe(part: State) -> ShardMap:
    optimizer, entries = _origins[id(part["optimizer"])]
    name = part["optimizer"].key.removesuffix(".optimizer")
    for entry in entries_in(part["param_state"]):
        parsed = parse_key(entry.key)
        if hasattr(entry, "local_shape") and not (parsed and parsed.shard == name):
            raise ValueError(f"it has the key {entry.key}")
    groups = getattr(optimizer, "group_of_every_param", {})
    shard, padded = ShardMap(name, {}, {}, frozenset(), [], []), set()
    for number, buffer in enumerate(optimizer.buffers):
        for index, bucket in enumerate(buffer.buckets):
            shard.buckets[number, index] = int(bucket.numel_unpadded)
        for param, (start, end, index) in buffer.param_index_map.items():
            size, start = int(end - start), int(start - buffer.buckets[index].offset)
            _require_start(optimizer, (number, index), param, start)
            own = entries.get(id(param), [])
            pieces = pieces_of(own, size)
            if size and not pieces:
                key = own[0].sharded.key if own else ""
                shard.unplaced.append(Unplaced((number, index), start, size, key))
            for skipped, piece in pieces:
                stacked = (1,) * piece.prepend_axis_num  # Layers and experts.
                box = Box(_ints(piece.global_offset), (*stacked, *_ints(piece.local_shape)))
                place = (number, index), start + skipped, piece.key, box
                shard.runs.append(Run(*place, groups.get(param), not is_main(piece)))
                shard.shapes[piece.key] = _ints(piece.global_shape)
                if piece.allow_shape_mismatch:
                    padded.add(piece.key)
    interleaved = {key: rows for key in shard.shapes if (rows := _interleaving(optimizer, key))}
    parallel = _parallel_sizes(optimizer)
    return shard._replace(padded=frozenset(padded), interleaved=interleaved, parallel=parallel)


def _parallel_sizes(optimizer: Any) -> dict[str, int]:
    params = (param for buffer in optimizer.buffers for param in buffer.param_index_map)
    has_experts = not all(getattr(param, "allreduce", True) for param in params)
    config, axes = _config_of(optimizer), _OF_ALL + _OF_EXPERTS * has_experts
    return {axis: int(getattr(config, f"{axis}_parallel_size", None) or 1) for axis in axes}


def _config_of(optimizer: Any) -> Any:
    return getattr(next(iter(getattr(optimizer, "model_chunks", ())), None), "config", None)


def _interleaving(optimizer: Any, key: str) -> int:
    """Bridge undoes it in the weights that it saves, but not in the optimizer's state."""
    config = _config_of(optimizer)
    if not (_GATED.search(key) and getattr(config, "gated_linear_unit", False)):
        return 0
    if "experts" not in key and os.environ.get("USE_ACT_FUSION_FOR_DENSE") != "1":
        return 0
    kind = "shared_expert" if "shared_experts" in key else "mlp"
    return int(getattr(config, f"moe_{kind}_glu_interleave_size", None) or 0)


def is_main(entry: Any) -> bool:
    from megatron.core.dist_checkpointing.mapping import is_main_replica

    return bool(is_main_replica(entry.replica_id))


def _require_start(optimizer: Any, bucket: BucketId, param: torch.Tensor, start: int) -> None:
    """Megatron saves by these ranges, which it has only for this rank's own parameters."""
    (buckets,) = optimizer.gbuf_ranges[bucket[0]].values()
    own = buckets[bucket[1]]["param_map"].get(param)
    if own and own["gbuf_world_in_bucket"].start - own["param"].start != start:
        raise ValueError("a parameter is not where its buffer says")


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))
