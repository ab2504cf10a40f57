"""The sum that the guard and the traces are made of."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ckpt_fix.runtime.guard import fingerprints
from megatron_ckpt_fix.runtime.guard.fingerprints import Box, Sums, is_readable

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int16, torch.float64, torch.uint8])


def total(tensor):
    sums = Sums()
    sums.add("", tensor, Box.all_of(tensor.shape))
    return sums.totals()[""]


@st.composite
def tensors(draw):
    shape, dtype = draw(st.lists(st.integers(1, 6), max_size=4)), draw(DTYPES)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(256, (size,), generator=generator).byte().view(dtype).reshape(shape)


def runs(data, length):
    cuts = data.draw(st.sets(st.integers(0, length), max_size=2))
    return list(itertools.pairwise(sorted({0, length, *cuts})))


@given(tensors(), st.data())
def test_it_adds_up_over_any_boxes_and_flat_runs(tensor, data):
    sums = Sums()
    for spans in itertools.product(*(runs(data, length) for length in tensor.shape)):
        part = tensor[tuple(slice(*span) for span in spans)]
        box = Box(tuple(tensor.shape), tuple(start for start, _ in spans), tuple(part.shape))
        for start, stop in runs(data, part.numel()):
            sums.add("", part.reshape(-1)[start:stop], box, start)
    assert sums.totals()[""] == total(tensor)


@given(tensors(), st.data())
def test_any_one_bit_changes_it(tensor, data):
    before, content = total(tensor), tensor.view(-1).view(torch.uint8)
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert total(tensor) != before


def test_the_same_values_in_other_places_change_it():
    tensor = torch.arange(64.0).reshape(4, 4, 4)
    moved = tensor, tensor.flip(0), tensor.flip(1), tensor.mT, tensor.roll(1), -tensor
    assert len(set(map(total, moved))) == len(moved)


@given(tensors())
def test_the_code_for_devices_gives_the_same_in_small_chunks(tensor):
    expected = total(tensor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprints, "_on_device", lambda bits: bits)
        patch.setattr(fingerprints, "_CHUNK", 5)
        assert total(tensor) == expected


def test_no_chunk_is_larger_than_the_limit():
    for width in (1, 1000, 10**8):
        sizes = [len(a) * len(b) for a, b in fingerprints._blocks(7, 10**8, width)]
        assert sum(sizes) == 10**8 - 7 and max(sizes) <= fingerprints._CHUNK


def test_what_cannot_be_read_is_not():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    quantized = torch.ones(4).as_subclass(type("Quantized", (torch.Tensor,), {}))
    unreadable = freed, quantized, torch.ones(4, device="meta"), torch.ones(4).to_sparse()
    assert not any(map(is_readable, unreadable))
    assert is_readable(torch.ones(0)) and is_readable(torch.nn.Parameter(torch.ones(1)))


def test_the_storage_can_still_be_freed_and_strides_do_not_matter():
    tensor = torch.arange(12.0)
    assert total(tensor[1::2]) == total(tensor[1::2].clone())
    tensor.untyped_storage().resize_(0)
