"""Resumes on the same job, on other ranks, and under other wrappers."""

import json
import shutil

import pytest
import torch
from plain_jobs import (
    HAS_MUON,
    LAYOUTS,
    is_verified,
    new_job,
    on_ranks,
    refused,
    said,
    save,
    snapshot,
)
from support import TESTS, command, python
from torch import nn

from megatron_ckpt_fix import pytorch
from megatron_ckpt_fix.selftest.plain_job import Model
from megatron_ckpt_fix.selftest.scenarios import PYTORCH

pytestmark = pytest.mark.job

ALL = "model", "optimizer", "scheduler", "scaler", "data", "rng"


def test_the_selftest_and_parity(tmp_path, is_sample):
    sample = ["torch-fsdp2", "torch-fsdp2-step-zero", "torch-fsdp2-unused"]
    done = command(
        "selftest", *(sample if is_sample else ["pytorch"]), "--json", "--keep", tmp_path
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {row["name"]: row for row in json.loads(done.stdout)["scenarios"]}
    assert {name: row["fixed"]["outcome"] for name, row in rows.items()} == {
        name: "exact" if HAS_MUON or "muon" not in name else "untested"
        for name in (sample if is_sample else PYTORCH)
    }
    assert "resume verified" in rows["torch-fsdp2"]["fixed"]["guard"][0]
    # torch's helpers step a fresh optimizer, and make up state for an unused parameter.
    assert rows["torch-fsdp2-step-zero"]["stock"]["detail"].startswith("steps")
    assert "optimizer.state.spare" in rows["torch-fsdp2-unused"]["stock"]["detail"]
    (straight,) = tmp_path.glob("trace-torch-fsdp2-step-zero-train.*")
    resumed = tmp_path.glob("trace-torch-fsdp2-step-zero-resume.*")
    assert sorted(command("parity", straight, each).returncode for each in resumed) == [0, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("first", "others"),
    [("fsdp2", [("fsdp2", 3), ("fsdp2", 1), ("ddp", 2)]), ("ddp", [("fsdp2", 3), ("", 1)])],
)
@pytest.mark.sample(first=["fsdp2"])
def test_other_ranks_and_wrappers(first, others, layout, tmp_path):
    options = {"special": "unused", "muon": "whole" * HAS_MUON}

    def train():
        job = new_job(first, seed=1, steps=2, **options)
        pytorch.save(tmp_path, **job.parts, layout=layout)
        return snapshot(job)

    def resume():
        job = new_job(wrapper, **options)
        if ranks != 2:
            refused("data positions of 2 ranks", job, tmp_path)
        restored = pytorch.load(tmp_path, **job.parts | {"data": None})
        assert ("rng" in restored.components) == (ranks == 2) and is_verified()
        assert snapshot(job) == saved
        job.train_step(3)

    saved = on_ranks(2, train)[0]
    assert not [key for key in saved if key.startswith("spare.") and " " in key]
    for wrapper, ranks in others:  # noqa: B007
        on_ranks(ranks, resume)


def test_a_save_leaves_a_fresh_optimizer_fresh(tmp_path):
    def work():
        job = new_job("fsdp2")
        before = snapshot(job)
        pytorch.save(tmp_path, **job.parts)
        assert snapshot(job) == before and not job.optimizers[0].state
        job.train_step(1)
        assert pytorch.load(tmp_path, **job.parts).components == ALL
        assert snapshot(job) == before and not job.optimizers[0].state

    on_ranks(2, work)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loaded_tensors_share_no_memory(layout, tmp_path):
    def work():
        saved, jobs = save(tmp_path, layout=layout), [new_job(), new_job()]
        for job in jobs:
            pytorch.load(tmp_path, **job.parts)
        jobs[0].train_step(3)
        for file in tmp_path.iterdir():
            with file.open("r+b") as opened:
                opened.write(bytes(file.stat().st_size))
        assert snapshot(jobs[1]) == saved != snapshot(jobs[0])
        jobs[1].train_step(3)
        assert snapshot(jobs[1])["embedding.weight step"] == 3

    on_ranks(1, work)


def test_compiled_and_checkpointed_modules_have_plain_names(tmp_path):
    from safetensors.torch import load_file
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def work():
        inner = Model()
        inner.block = checkpoint_wrapper(torch.compile(inner.block, backend="eager"))
        job = new_job("ddp", seed=1, model=inner)
        job.model = torch.compile(job.model, backend="eager")
        pytorch.save(tmp_path, **job.parts, layout="full")
        plain = new_job()
        pytorch.load(tmp_path, **plain.parts)
        assert is_verified()
        plain.model.load_state_dict(load_file(tmp_path / "model.safetensors"))
        plain.train_step(1)
        pytorch.save(tmp_path, **plain.parts)
        pytorch.load(tmp_path, **job.parts)
        assert list(snapshot(job).values()) == list(snapshot(plain).values()) and is_verified()

    on_ranks(1, work)


def test_a_scheduler_whose_load_sets_the_rate_does_not_get_the_last_word(tmp_path):
    class Eager(torch.optim.lr_scheduler.StepLR):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.optimizer.param_groups[0]["lr"] = self.base_lrs[0]

    def job_of(steps):
        job = new_job()
        job.schedulers = [Eager(job.optimizers[0], 1, 0.5)]
        for step in range(steps):
            job.train_step(step)
        return job

    def work():
        pytorch.save(tmp_path, **job_of(2).parts)
        pytorch.load(tmp_path, **(job := job_of(0)).parts)
        assert snapshot(job)["rates"] == [0.0025]

    on_ranks(1, work)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_keeps_its_own_dtype_and_modules_their_extra_state(layout, tmp_path):
    class Counting(nn.Linear):
        seen = ()

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    def work():
        torch.manual_seed(1)
        first, second = (Counting(2, 2, dtype=torch.bfloat16) for _ in range(2))
        optimizers = [torch.optim.SGD(model.parameters()) for model in (first, second)]
        first.seen, master = (1, torch.distributed.get_rank()), torch.rand(2, 2)
        optimizers[0].state[first.weight] = {"master": master, "phase": "warm"}
        pytorch.save(tmp_path, first, optimizers[0], layout=layout)
        pytorch.load(tmp_path, second, optimizers[1])
        state = optimizers[1].state[second.weight]
        assert torch.equal(state["master"], master) and state["phase"] == "warm"
        assert second.seen == first.seen and is_verified()

    on_ranks(2, work)


@pytest.mark.parametrize("stop", [0, 2, 3, 4])
def test_a_stateful_data_loader(stop, tmp_path):
    """Its epochs have 3 batches. Each new iterator draws from the generator that dropout uses."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    def train(seed, resume):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout())
        loader = StatefulDataLoader(torch.arange(6.0)[:, None], batch_size=2, shuffle=True)
        done, seen = 0, []
        if resume:
            done = pytorch.load(tmp_path, model, data=loader).extra["done"]
        elif stop == 0:
            pytorch.save(tmp_path, model, data=loader, extra={"done": 0})
        while done < 8:
            for batch in loader:
                seen.append(model(batch).tolist())
                if (done := done + 1) == stop:
                    pytorch.save(tmp_path, model, data=loader, extra={"done": done})
        return seen

    straight = on_ranks(1, lambda: train(1, False))[0]
    assert on_ranks(1, lambda: train(2, True))[0] == straight[stop:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", [4, 6])
def test_a_sampler_that_the_loop_tells_its_epoch(stop, workers, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def train(seed, resume):
        torch.manual_seed(seed)
        model, rows = nn.Sequential(nn.Linear(1, 4), nn.Dropout()), torch.arange(12.0)[:, None]
        sampler, seen = torch.utils.data.DistributedSampler(rows), []
        loader = StatefulDataLoader(rows, batch_size=2, sampler=sampler, num_workers=workers)
        first = pytorch.load(tmp_path, model, data=loader).extra["epoch"] if resume else 0
        for epoch in range(first, 3):
            sampler.set_epoch(epoch)
            for batch in loader:
                seen.append(model(batch).tolist())
                if len(seen) == stop and not resume:
                    pytorch.save(tmp_path, model, data=loader, extra={"epoch": epoch})
        return seen

    straight = on_ranks(2, lambda: train(1, False))
    assert on_ranks(2, lambda: train(2, True)) == [seen[stop:] for seen in straight]


def test_the_guard_names_what_a_load_has_lost(tmp_path):
    def work():
        save(tmp_path, "fsdp2")
        job = new_job("fsdp2")
        optimizer, is_last = job.optimizers[0], torch.distributed.get_rank() == 1
        moment = lambda: optimizer.state[job.model.block[0].weight]["exp_avg"]._local_tensor  # noqa: E731
        optimizer.register_load_state_dict_post_hook(lambda _: moment().mul_(1 + is_last))
        pytorch.load(tmp_path, **job.parts)
        return said

    (line,) = on_ranks(2, work)[0]
    assert line.startswith("WARNING") and "first moments differ (block.0.weight)." in line


def test_without_a_process_group_or_megatron(tmp_path):
    example = TESTS.parent / "examples" / "pytorch_resume.py"
    hidden = "import sys, runpy; sys.modules['megatron'] = None; del sys.argv[0]"
    run = f"{hidden}; runpy.run_path(sys.argv[0], run_name='__main__')"
    straight, resumed = (python("-c", run, example, tmp_path / "run") for _ in range(2))
    assert straight.returncode == 0 and "torch.distributed is" not in straight.stderr
    assert resumed.stdout.splitlines() == straight.stdout.splitlines()[4:] != []
    assert "megatron-ckpt-fix: resume verified" in resumed.stderr


@pytest.mark.parametrize("layout", LAYOUTS)
def test_version_1_still_loads(layout, tmp_path):
    sample = TESTS / "samples" / "pytorch-v1"
    folder = shutil.copytree(sample / layout, tmp_path / layout)

    def work():
        job = new_job("fsdp2", precision="fp16")
        restored = pytorch.load(folder, **job.parts)
        assert restored == pytorch.Restored(ALL, {"step": 2}, {"lr": 0.01}) and is_verified()
        return {key: value for key, value in snapshot(job).items() if key != "schedulers"}

    assert on_ranks(2, work)[0] == json.loads((sample / "state.json").read_text())
    assert command("check", folder).returncode == 0
