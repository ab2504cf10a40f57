"""Finds one of a rank's shards of a tensor by its offset."""

import itertools
from collections.abc import Iterator
from typing import Any

_POSITIONS = "_ckpt_fix_positions"


def likeliest_first(container: Any, shards: list[Any], offset: Any) -> Iterator[Any]:
    """Megatron's own search goes through these, so it still judges each."""
    if _POSITIONS not in vars(container):
        numbered = reversed(list(enumerate(shards)))  # Of two at one offset, it takes the first.
        vars(container)[_POSITIONS] = {tuple(s._sh_ten.global_offset): n for n, s in numbered}
    position = vars(container)[_POSITIONS].get(offset, 0)
    return itertools.chain(shards[position : position + 1], shards)
