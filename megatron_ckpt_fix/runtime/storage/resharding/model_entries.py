"""Finds each parameter in the model's sharded state dict, and the tensors it is stored as."""

import bisect
import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...trees import OF_MEGATRON, leaves


class Entry(NamedTuple):
    """It holds a parameter's elements from `start` on."""

    start: int
    shape: torch.Size
    sharded: Any  # A copy without the data, since frameworks go on to rename the original.


def entries_in(state: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(state, OF_MEGATRON) if hasattr(leaf, "replica_id")]


def entries_of(params: Iterable[torch.Tensor], model_state: Any) -> dict[int, list[Entry]]:
    """By the parameter's id. A save or load of the dict leaves only views of them in it."""
    entries = [each for each in entries_in(model_state) if isinstance(each.data, torch.Tensor)]
    # FP8 parameters are stored through another tensor, which names them.
    named = {getattr(e.data, "_checkpoint_parameter_id", id(e.data)): e for e in entries}
    views = {e.data.data_ptr(): e for e in entries if _has_address(e.data, torch.Tensor)}
    addresses, found = sorted(views), {}
    for param in params:
        if id(param) in named:
            found[id(param)] = [_entry(0, named[id(param)])]
        elif _has_address(param, torch.nn.Parameter):
            first = param.data_ptr()
            low, high = (bisect.bisect_left(addresses, at) for at in (first, first + param.nbytes))
            found[id(param)] = [
                _entry((at - first) // param.element_size(), views[at])
                for at in addresses[low:high]
                if views[at].data.dtype == param.dtype
            ]
    return found


def pieces_of(entries: list[Entry], size: int) -> list[tuple[int, Any]]:
    """The stored tensors and their first elements. None, unless they tile the parameter."""
    pieces = [(entry.start + at, piece) for entry in entries for at, piece in _built(entry)]
    pieces.sort(key=lambda piece: piece[0])
    ends = [start + torch.Size(piece.local_shape).numel() for start, piece in pieces]
    return pieces if [0, *ends] == [*(start for start, _ in pieces), size] else []


def _entry(start: int, sharded: Any) -> Entry:
    hollow = copy.copy(sharded)
    hollow.data = None
    return Entry(start, sharded.data.shape, hollow)


def _has_address(tensor: torch.Tensor, kind: type) -> bool:
    is_dense = type(tensor) is kind and tensor.layout is torch.strided and tensor.is_contiguous()
    return is_dense and not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


def _built(entry: Entry) -> list[tuple[int, Any]]:
    _, shape, sharded = entry
    if not hasattr(sharded, "build_fn"):
        return [(0, sharded)] if _is_plain(sharded, shape) and shape.numel() else []
    probe = torch.empty(shape, device="meta")
    try:
        built = entries_in(sharded.build_fn(sharded.key, probe, sharded.replica_id, None))
    except Exception:  # A factory that needs values does more than cut the tensor up.
        return []
    if not all(_is_run_of(probe, each) for each in built):
        return []
    return [(each.data.storage_offset(), each) for each in built if each.data.numel()]


def _is_run_of(whole: torch.Tensor, sharded: Any) -> bool:
    part = sharded.data
    return (
        isinstance(part, torch.Tensor)
        and _is_plain(sharded, part.shape)
        and part.untyped_storage()._cdata == whole.untyped_storage()._cdata
        and part.is_contiguous()
    )


def _is_plain(sharded: Any, shape: torch.Size) -> bool:
    if not hasattr(sharded, "local_shape") or sharded.flattened_range is not None:
        return False
    local = tuple(sharded.local_shape)
    return tuple(shape) in (local, (1,) * sharded.prepend_axis_num + local)
