"""What rank 0 must learn from the others, since it alone writes the common state."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..collectives import all_reduce_highest, rank, size


def all_reduce_union(
    mine: dict[Any, Any], is_better: Callable[[Any, Any], bool] = lambda new, known: False
) -> dict[Any, Any]:
    """Every rank's keys, each with the best value, or else with that of the lowest rank.

    Only a rank with something new sends, so the work does not grow with the number of ranks.
    """
    if size() == 1:
        return mine
    known: dict[Any, Any] = {}
    while True:
        news = {k: v for k, v in mine.items() if k not in known or is_better(v, known[k])}
        sender = -all_reduce_highest(-(rank() if news else size()))[0]  # The lowest.
        if sender == size():
            return known
        message = [_on_host(news)]
        dist.broadcast_object_list(message, src=sender)
        known |= message[0]


def _on_host(value: Any) -> Any:
    """A pickled tensor would be rebuilt on the sender's GPU."""
    if isinstance(value, dict):
        return {key: _on_host(each) for key, each in value.items()}
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else copy.copy(value)
