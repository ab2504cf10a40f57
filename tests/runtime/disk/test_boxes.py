"""Boxes against numpy's own indexing."""

import numpy
from hypothesis import given
from hypothesis import strategies as st

from megatron_ckpt_fix.runtime.disk.boxes import Box, overlaps

SIDE = 9


def boxes(axes):
    offsets, shapes = (st.tuples(*[st.integers(least, 4)] * axes) for least in (0, 1))
    return st.builds(Box, offsets, shapes)


pairs = st.integers(0, 4).flatmap(lambda axes: st.tuples(boxes(axes), boxes(axes)))
ends = st.integers(-3, 70)


def numbers_in(box):
    """Each element of the whole tensor is its own position."""
    whole = Box.all_of((SIDE,) * len(box.shape))
    return numpy.arange(whole.size).reshape(whole.shape)[box.within(whole)].reshape(-1)


@given(pairs, ends, ends)
def test_blocks_hold_the_run_in_order(pair, start, stop):
    box, at = pair[0], max(start, 0)
    blocks = list(box.blocks(start, stop))
    for first, block in blocks:
        assert first == at and block.size
        assert list(numbers_in(block)) == list(numbers_in(box)[at : at + block.size])
        at += block.size
    assert at == max(min(stop, box.size), start, 0)
    assert len(blocks) <= max(2 * len(box.shape) - 1, 1)


@given(pairs, ends, ends)
def test_overlaps_deliver_each_wanted_element_once(pair, start, stop):
    box, wanted = pair
    delivered = []
    for span, block, part in overlaps(box, start, stop, wanted):
        values = numbers_in(box)[span].reshape(block.shape)[part.within(block)].reshape(-1)
        assert list(values) == list(numbers_in(part))
        delivered += list(values)
    held = numbers_in(box)[max(start, 0) : max(stop, 0)]
    assert sorted(delivered) == sorted(set(held) & set(numbers_in(wanted)))
