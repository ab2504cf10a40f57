"""Checkpoints that hand-written helpers wrote, and optimizers with helpers of their own."""

import random

import numpy
import owner_sharded
import pytest
import torch
import torch.distributed as dist
from plain_jobs import is_verified, new_job, on_ranks, refused, snapshot, warnings
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from megatron_ckpt_fix import CheckpointFixError, pytorch
from megatron_ckpt_fix.selftest.plain_job import Model

pytestmark = pytest.mark.job

COUNTERS = {"global_step": 2, "current_epoch": 0, "seed": 1, "world_size": 2}


def write_as_a_helper_does(folder, wrapper):
    job = new_job(wrapper, seed=1, steps=2, precision="fp16")
    if wrapper == "fsdp2":
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights, state = get_state_dict(job.model, job.optimizers[0], options=options)
    else:
        weights, state = job.model.module.state_dict(), job.optimizers[0].state_dict()
    if dist.get_rank() == 0:
        save_file(
            {name: each.clone() for name, each in weights.items()}, folder / "model.safetensors"
        )
        state["param_groups"][0] |= {"fused": True, "foreach": False}
        streams = {"torch": torch.get_rng_state(), "numpy": numpy.random.get_state()}
        files = {
            "optimizer.pt": state,
            "scheduler.pt": job.schedulers[0].state_dict(),
            "grad_scaler.pt": job.scaler.state_dict(),
            "rng_state.pt": streams | {"python": random.getstate(), "cuda": torch.zeros(16).byte()},
        }
        for name, content in (files | {f"{k}.pth": {k: v} for k, v in COUNTERS.items()}).items():
            torch.save(content, folder / name)
    return snapshot(job), job.scaler.state_dict(), draws()


def draws():
    return random.random(), numpy.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("first", ["fsdp2", "ddp"])
def test_a_helpers_folder(first, tmp_path):
    def resume():
        for wrapper in ("fsdp2", "ddp"):
            job = new_job(wrapper, precision="fp16")
            restored = pytorch.load(tmp_path, **job.parts | {"data": None})
            assert (snapshot(job), job.scaler.state_dict(), draws()) == saved
            assert restored.extra == COUNTERS
            assert job.optimizers[0].param_groups[0]["fused"] is None
            job.train_step(3)
        return warnings()

    saved = on_ranks(2, lambda: write_as_a_helper_does(tmp_path, first))[0]
    assert "one rank's random state" in on_ranks(3, resume)[0][0]


def test_state_by_index_must_fit(tmp_path):
    def work():
        write_as_a_helper_does(tmp_path, "ddp")
        job, options = new_job(), {"scheduler": None, "data": None}
        params = list(job.model.parameters())
        fewer, turned = torch.optim.AdamW(params[1:]), torch.optim.AdamW(params[::-1])
        other = torch.optim.lr_scheduler.StepLR(job.optimizers[0], 1)
        refused("another kind or number of schedulers", job, tmp_path, scheduler=other, data=None)
        refused("kind of optimizer", job, tmp_path, optimizer=torch.optim.SGD(params), **options)
        refused("keyed by index", job, tmp_path, optimizer=fewer, **options)
        refused("does not fit a parameter", job, tmp_path, optimizer=turned, **options)

    on_ranks(1, work)


def test_what_fsdp1_wrote(tmp_path):
    def work():
        saved = write_as_a_helper_does(tmp_path, "ddp")[0]
        (tmp_path / "optimizer.pt").rename(tmp_path / "optimizer_rank0.pt")
        job = new_job("fsdp2")
        refused("FSDP1's optimizer_rank.*weights_only=True", job, tmp_path, data=None)
        pytorch.load(tmp_path, **job.parts, weights_only=True)
        assert snapshot(job)["block.0.weight"] == saved["block.0.weight"]
        (tmp_path / "model.safetensors").rename(tmp_path / "model_rank0.pt")
        refused("FSDP1's model_rank", job, tmp_path, weights_only=True)

    on_ranks(1, work)


def test_one_file_of_weights(tmp_path):
    weights = {name: each.clone() for name, each in Model().state_dict().items()}
    del weights["head.weight"]  # As Hugging Face leaves out a tied name.
    save_file(weights, tmp_path / "w.safetensors")
    torch.save(weights, tmp_path / "bare.pth")
    wrapped = {f"module._orig_mod.{name}": each for name, each in weights.items()}
    torch.save({"model_state_dict": wrapped, "epoch": 3}, tmp_path / "nested.pth")

    def work():
        for file in sorted(tmp_path.iterdir()):
            job = new_job("fsdp2")
            refused("holds no optimizer state", job, file, scheduler=None, data=None)
            assert pytorch.load(file, job.model).components == ("model",)
            assert snapshot(job)["embedding.weight"] == weights["embedding.weight"].tolist()

    on_ranks(2, work)


def test_an_optimizer_with_owning_ranks(tmp_path):
    def train(steps, seed, resume=False):
        torch.manual_seed(seed)
        model = Model()
        optimizer = owner_sharded.Optimizer(model)
        if resume:
            pytorch.load(tmp_path, model, optimizer)
            assert is_verified()
        seen = [owner_sharded.everything(model, optimizer)]
        for step in steps:
            owner_sharded.train_step(model, optimizer, step)
            seen.append(owner_sharded.everything(model, optimizer))
            if step == 4:
                with pytest.raises(CheckpointFixError, match="use layout='full'"):
                    pytorch.save(tmp_path, model, optimizer, layout="sharded")
                pytorch.save(tmp_path, model, optimizer)
        return seen

    def as_helpers_do():
        model = Model()
        optimizer = owner_sharded.Optimizer(model)
        pytorch.load(tmp_path, model, optimizer)
        on_first = owner_sharded.get_model_state_dict(model)
        owner_sharded.Optimizer(other := Model())
        owner_sharded.set_model_state_dict(other, on_first)
        return owner_sharded.everything(other, optimizer)

    straight = on_ranks(2, lambda: train(range(1, 9), 1))[0]
    assert on_ranks(2, lambda: train(range(5, 9), 2, True))[0] == straight[4:]
    for ranks in (3, 1):
        assert on_ranks(ranks, lambda: train([], 2, True))[0] == straight[4:5]
    assert on_ranks(2, as_helpers_do)[0] != straight[4], "an empty dict keeps random weights"
