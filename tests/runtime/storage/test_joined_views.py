"""Which parts are joined where they lie, and which are left to `torch.cat`."""

import pytest
import torch

from megatron_ckpt_fix.runtime.storage.speed.joined_views import as_one_view

BUCKET = torch.arange(60.0)
WEIGHT = BUCKET[12:36].view(6, 4)
FIRST, SECOND = WEIGHT.chunk(2)
JOINED = {
    "halves": [FIRST, SECOND],
    "uneven parts": list(WEIGHT.split([1, 3, 2])),
    "a bias": list(BUCKET[5:11].chunk(2)),
    "with gradients": list(WEIGHT.detach().requires_grad_().chunk(2)),
}
LEFT = {
    "swapped": [SECOND, FIRST],
    "the same twice": [FIRST, FIRST],
    "a gap": [WEIGHT[:2], WEIGHT[3:]],
    "another storage": [FIRST, BUCKET.clone()[24:36].view(3, 4)],
    "another dtype": [FIRST, SECOND.view(torch.int32)],
    "another width": [FIRST, SECOND.view(4, 3)],
    "columns": list(WEIGHT.chunk(2, dim=1)),
    "turned": [BUCKET[:4].view(2, 2).T, BUCKET[4:8].view(2, 2).T],
    "a subclass": [torch.nn.Parameter(FIRST), torch.nn.Parameter(SECOND)],
    "scalars": [BUCKET[0], BUCKET[1]],
    "one part": [WEIGHT],
    "no tensors": [None, None],
    "a dict": {0: FIRST, 1: SECOND},
}


@pytest.mark.parametrize("parts", JOINED.values(), ids=JOINED)
def test_parts_side_by_side_give_what_cat_gives(parts):
    joined = as_one_view(parts)
    assert torch.equal(joined, torch.cat(parts)) and joined.is_contiguous()
    assert joined.data_ptr() == parts[0].data_ptr() and not joined.requires_grad


@pytest.mark.parametrize("parts", LEFT.values(), ids=LEFT)
def test_other_parts_are_left_to_cat(parts):
    assert as_one_view(parts) is None
