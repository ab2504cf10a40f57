"""Tests whether weights that differ from their masters lie where the masters just came from."""

import bisect
from typing import NamedTuple

import numpy

from ..masters.links import Link, Part
from ..masters.updates import direction
from ..reader import keys
from ..reader.arrays import Array, as_numbers, chunk_bits, flat, rounded
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts, is_number

_SAMPLE = 4096  # Of the elements that differ, in each weight.


class Staleness(NamedTuple):
    differing: int = 0
    explained: int = 0  # By chance, that would be half.


def measure_staleness(checkpoint: Checkpoint, facts: Facts, link: Link) -> Staleness:
    dtype = checkpoint.tensors[link.weight.key].dtype
    weights, lag = flat(chunk_bits(checkpoint, link.weight)), Staleness()
    decay = max(filter(is_number, (group.get("weight_decay") for group in facts.groups)), default=0)
    for part in link.parts:
        masters, *moments = _states(checkpoint, part)
        for own, target in part.blocks():
            bits = weights[target]
            where = rounded(masters[own], dtype) != bits
            values = masters[own][where].view(numpy.float32)
            update = direction([each[own][where].view(numpy.float32) for each in moments], facts)
            explained = 0
            with numpy.errstate(all="ignore"):
                if update is not None:
                    gap = numpy.sign(numpy.asarray(as_numbers(bits[where], dtype)) - values)
                    signs = numpy.sign(update), numpy.sign(update + decay * values)
                    explained = int(((gap == signs[0]) | (gap == signs[1])).sum())
            lag = Staleness(lag.differing + len(values), lag.explained + explained)
            if lag.differing >= _SAMPLE:
                return lag
    return lag


def _states(checkpoint: Checkpoint, part: Part) -> list[Array]:
    """The masters' chunk, and the same chunk of each moment that is stored."""
    for names in (("exp_avg", "exp_avg_sq"), ("momentum_buffer",), ()):
        chunks = [_sibling(checkpoint, part.master, name) for name in names]
        if all(chunks):
            break
    return [flat(chunk_bits(checkpoint, chunk)) for chunk in (part.master, *chunks) if chunk]


def _sibling(checkpoint: Checkpoint, master: Item, state: str) -> Item | None:
    tensor = checkpoint.tensors.get(keys.with_state(master.key, state))
    if tensor is None or tensor.dtype != "float32":
        return None
    at = bisect.bisect_left(tensor.chunks, master.offsets, key=lambda chunk: chunk.offsets)
    same = (
        c
        for c in tensor.chunks[at : at + 2]
        if (c.offsets, c.sizes) == (master.offsets, master.sizes)
    )
    return next(same, None)
