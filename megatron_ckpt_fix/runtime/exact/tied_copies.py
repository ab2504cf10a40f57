"""Gives a later pipeline stage's copy of a tied weight its own values back."""

from typing import Any

import torch
import torch.distributed as dist

from ..optimizer_view import slots_of


@torch.no_grad()
def restore_tied_copies(distributed: Any) -> None:
    """From the copy's master weights, which are saved for each stage. Only offload needs it."""
    if not hasattr(distributed.optimizer, "sub_optimizers"):
        return
    group = distributed.data_parallel_group
    own = {id(slot.param): slot for slot in slots_of(distributed)}
    params = (param for buffer in distributed.buffers for param in buffer.params)
    for param in (param for param in params if getattr(param, "shared", False)):
        flat, run = param.data.view(-1), slice(0, 0)
        if slot := own.get(id(param)):
            run = slice(slot.start, slot.start + slot.updated.numel())
            flat[run].copy_(slot.updated)
        runs: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(runs, run, group)
        for rank, each in enumerate(runs):
            if each.stop:
                dist.broadcast(flat[each], dist.get_global_rank(group, rank), group)
