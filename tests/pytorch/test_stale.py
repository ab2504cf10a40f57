"""A state dict that was taken once, before training. `make old-torch` runs this on torch 2.8.0."""

import pytest
import torch
from plain_jobs import on_ranks, whole
from torch.distributed.fsdp import fully_shard

from megatron_ckpt_fix import status
from megatron_ckpt_fix.pytorch import stale_keys

pytestmark = pytest.mark.job

FIX = "fsdp2-stale-state-dict"
HAS_FAULT = torch.__version__.startswith("2.8.")


def train_with_a_cached_dict():
    found = {}
    for device, rows in (("cpu", 3), ("meta", 3), ("cpu", 1)):
        torch.manual_seed(1)
        model = fully_shard(torch.nn.Linear(3, rows, device=device))
        if device == "meta":
            model.to_empty(device="cpu")
            for param in model.parameters():
                torch.nn.init.ones_(param)
        cached, optimizer = model.state_dict(), torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(2):
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
        both = [[*map(whole, each.values())] for each in (cached, model.state_dict())]
        found[device, rows] = stale_keys(cached, model), *both
    return found, status()[FIX]


def test_the_fix():
    stock, _ = on_ranks(2, train_with_a_cached_dict, disable=FIX)[0]
    fixed, state = on_ranks(2, train_with_a_cached_dict)[0]
    assert state == ("applied" if HAS_FAULT else "fixed-upstream")
    for case, (stale, cached, live) in stock.items():
        is_stale = HAS_FAULT and case[1] == 3  # An empty shard has nothing to lose.
        assert (stale, cached != live) == (["weight", "bias"] * is_stale, is_stale)
        assert fixed[case] == ([], live, live)


def test_the_check_names_what_a_cast_or_an_assignment_has_left_behind():
    def work():
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 4)))
        cached = model.state_dict()
        model.load_state_dict({key: value.clone() for key, value in cached.items()})
        assert stale_keys(cached, model) == []
        model.load_state_dict({"1.bias": cached["1.bias"].clone()}, strict=False, assign=True)
        assert stale_keys(cached, model) == ["1.bias"]
        assert stale_keys(cached, model.to(torch.bfloat16)) == list(cached)

    on_ranks(2, work)
