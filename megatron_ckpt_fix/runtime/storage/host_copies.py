"""Gives an asynchronous save its own copy of the host tensors that training goes on changing.

A persistent worker shares them with the rank, and so does a forked one if they are pinned or in
shared memory. Sharded objects and the common state need no copy: `save` has serialised them.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values

from ..trees import leaves


def copy_host_tensors(request: Any, sharded_state: Any) -> None:
    """Copies only what this rank writes and the writer has not copied itself, as it does views."""
    shards: list[Any] = [getattr(shard, "data", None) for shard in nested_values(sharded_state)]
    live = {tensor.untyped_storage() for tensor in shards if _is_on_host(tensor)}
    for tensor in _host_tensors([request.async_fn_args, getattr(request, "preload_fn", None)]):
        if tensor.untyped_storage() in live:
            tensor.data = tensor.clone()  # The writer's is a detached alias: the job's stays as is.


def _host_tensors(value: Any) -> Iterator[torch.Tensor]:
    for _, leaf in leaves(value, (list, tuple)):
        if isinstance(leaf, functools.partial):
            yield from _host_tensors(leaf.args)
        elif _is_on_host(leaf):
            yield leaf


def _is_on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu
