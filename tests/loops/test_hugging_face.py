"""distilgpt2 under FSDP2. `make pretrained` runs it, since it downloads the model."""

import hashlib

import pytest
import torch
from huggingface_hub import snapshot_download
from plain_jobs import LAYOUTS, is_verified, on_ranks
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel

from megatron_ckpt_fix import pytorch

TEXT = "A resumed run is bit for bit the run that was never stopped, or it says why not. "


def digest(tensors):
    content = (getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in tensors)
    return [hashlib.sha256(each).hexdigest() for each in content]


def train(hub, folder, resume=None):
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank + 10 * bool(resume))
    if resume:  # From random weights.
        model = GPT2LMHeadModel(AutoConfig.from_pretrained(hub))
    else:
        model = GPT2LMHeadModel.from_pretrained(hub)
    for module in (*model.transformer.h, model.train()):  # 50,257 rows do not divide by two.
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    tokens = AutoTokenizer.from_pretrained(hub)(TEXT * 3, return_tensors="pt").input_ids
    if resume:
        pytorch.load(folder / resume, model, optimizer, scheduler)
        assert is_verified()
    seen, weights = [], None
    for step in range(5 if resume else 1, 9):
        batch = tokens[:, step + rank :][:, :16]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        moments = [value for state in optimizer.state.values() for value in state.values()]
        seen.append((loss.item(), digest([*model.parameters(), *moments])))
        if step == 4:
            weights = digest(param.full_tensor() for param in model.parameters())
            for layout in LAYOUTS:
                pytorch.save(folder / layout, model, optimizer, scheduler, layout=layout, files=hub)
    return seen, weights


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    hub = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    folder = tmp_path_factory.mktemp("distilgpt2")
    return hub, folder, on_ranks(2, lambda: train(hub, folder), timeout=400)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_resumes_exactly(layout, straight):
    hub, folder, ranks = straight
    resumed = on_ranks(2, lambda: train(hub, folder, layout), timeout=400)
    assert [seen for seen, _ in resumed] == [seen[4:] for seen, _ in ranks]


def test_the_full_layout_opens_with_from_pretrained(straight):
    hub, folder, ranks = straight
    model, report = AutoModelForCausalLM.from_pretrained(folder / "full", output_loading_info=True)
    assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
    assert digest(model.parameters()) == ranks[0][1]
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (folder / "full", hub))
    assert ours(TEXT) == theirs(TEXT)
