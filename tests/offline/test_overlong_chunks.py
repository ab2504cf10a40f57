"""With torch's plan validation off, a bucket's last filler runs past the end of its tensor."""

import torch
from commands import differences, findings, report
from states import BUCKET, bucket, common, random

from tools.synthetic import Piece, Sharded, write


def with_filler(folder, overrun):
    weight, entries = random(200), {}
    for state, values in (("param", weight), ("exp_avg", weight), ("exp_avg_sq", weight**2)):
        filler = Piece((200,), torch.full((56 + overrun,), torch.nan), 1)
        entries[BUCKET + state] = Sharded((256,), [*bucket([values], 2).pieces, filler])
    return write(folder, entries | {"w": weight.bfloat16()}, common(format="dp_reshardable"))


def test_an_overlong_filler_is_no_finding_and_no_difference(tmp_path):
    overlong, exact = with_filler(tmp_path / "a", 128), with_filler(tmp_path / "b", 0)
    assert findings(overlong) == {} and differences(overlong, exact) == {}
    assert report("inspect", overlong)["status"] == 0
    assert report("repair", overlong, tmp_path / "out")["status"] == 0


def test_only_what_lies_within_the_tensor_is_state(tmp_path):
    values = torch.tensor([[1.0, 2, torch.nan], [3, 4, torch.nan]])
    overlong = write(tmp_path / "a", {"w": Sharded((2, 2), [Piece((0, 0), values)])}, common())
    exact = write(tmp_path / "b", {"w": values[:, :2].clone()}, common())
    assert findings(overlong) == findings(exact) and differences(overlong, exact) == {}


def test_a_chunk_that_has_moved_past_the_end_is_damage(tmp_path):
    moved = Sharded((8,), [Piece((0,), torch.ones(4)), Piece((5,), torch.ones(4))])
    assert "do not fit together" in findings(write(tmp_path / "a", {"w": moved}))["damaged"]
