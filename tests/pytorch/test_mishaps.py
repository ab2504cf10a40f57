"""Kills, failed writes and damaged files; and `check` and `diff` on these checkpoints."""

import itertools
import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from plain_jobs import LAYOUTS, new_job, on_ranks, refused, save, snapshot
from support import command

from megatron_ckpt_fix import CheckpointFixError, pytorch
from megatron_ckpt_fix.offline.check.run import check
from megatron_ckpt_fix.offline.workers import Team

pytestmark = pytest.mark.job

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


class Killed(BaseException):
    """After it, no further file operation happens."""


def report(*words):
    done = command(*words, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"status": done.returncode}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each layout after two steps, and after three."""
    folder = tmp_path_factory.mktemp("saved")

    def work():
        job = new_job("fsdp2", steps=1, precision="fp16")
        for step, layout in itertools.product((2, 3), LAYOUTS):
            if layout == LAYOUTS[0]:
                job.train_step(step)
            pytorch.save(folder / f"{layout}{step}", **job.parts, layout=layout)

    on_ranks(2, work)
    return folder


@both_layouts
def test_a_save_cut_off_at_any_rename_leaves_the_old_checkpoint_or_the_new(layout, tmp_path):
    def work():
        old, job, outcomes = save(tmp_path / "old", layout=layout), new_job(steps=3), []
        for fatal in itertools.count():
            folder, calls = (
                shutil.copytree(tmp_path / "old", tmp_path / f"{fatal}"),
                itertools.count(),
            )

            def replace(*paths, real=os.replace, calls=calls, fatal=fatal):
                if next(calls) >= fatal:
                    raise Killed
                real(*paths)

            try:
                with mock.patch("os.replace", replace):
                    pytorch.save(folder, **job.parts, layout=layout)
                return outcomes
            except Killed:
                pytorch.load(folder, **(resumed := new_job()).parts)
                outcomes.append([old, snapshot(job)].index(snapshot(resumed)))

    outcomes = on_ranks(1, work)[0]
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@both_layouts
def test_an_error_on_one_rank_is_raised_on_all(layout, tmp_path):
    def work():
        old, job = save(tmp_path, "fsdp2", layout), new_job("fsdp2", steps=1)
        full = mock.Mock(side_effect=OSError("No space left"))
        writers = [
            "torch.save",
            *["megatron_ckpt_fix.pytorch._weights_file.save_file"] * (layout == "full"),
        ]
        for writer, rank in [*((each, 0) for each in writers), ("torch.save", 1)]:
            failing = mock.patch(writer, full) if dist.get_rank() == rank else mock.MagicMock()
            with pytest.raises(CheckpointFixError, match="No space left"), failing:
                pytorch.save(tmp_path, **job.parts, layout=layout)
        refused("does not exist", job, tmp_path / ("nowhere" * (dist.get_rank() == 0)))
        with pytest.raises(CheckpointFixError, match="the ranks differ"):
            pytorch.save(tmp_path / f"rank{dist.get_rank()}", **job.parts)
        pytorch.load(tmp_path, **job.parts)
        assert snapshot(job) == old

    on_ranks(2, work)


def test_ranks_that_are_given_different_checkpoints(saved):
    def work():
        refused("different checkpoints", new_job("fsdp2"), saved / f"full{2 + dist.get_rank()}")

    on_ranks(2, work)


def flip(file, other):
    """A byte of the first tensor or pickle, or in safetensors of the last."""
    content = bytearray(file.read_bytes())
    content[-1 if file.suffix == ".safetensors" else 70] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "flipped": flip,
    "cut": lambda file, other: os.truncate(file, file.stat().st_size - 9),
    "missing": lambda file, other: file.unlink(),
    "swapped": lambda file, other: shutil.copy(other, file),
}


@both_layouts
@pytest.mark.sample(layout=["sharded"])
def test_every_damaged_file_is_named_by_the_load_and_by_check(layout, saved, tmp_path):
    source, other, copies = saved / f"{layout}2", saved / f"{layout}3", {}
    for file, kind in itertools.product(source.iterdir(), DAMAGE):
        is_same = kind == "swapped" and file.read_bytes() == (other / file.name).read_bytes()
        if file.suffix != ".json" and not is_same:
            copy = shutil.copytree(source, tmp_path / f"{kind}-{len(copies)}" / "c")
            DAMAGE[kind](copy / file.name, other / file.name)
            copies[copy] = file.name

    def work():
        job = new_job("fsdp2", precision="fp16")
        for copy, name in copies.items():
            with pytest.raises(CheckpointFixError, match=name):
                pytorch.load(copy, **job.parts)
        for copy, name in list(copies.items())[dist.get_rank() :: 2]:
            assert name in str(check(str(copy), Team()).findings), copy

    assert len(copies) >= 24
    on_ranks(2, work)


@both_layouts
def test_check_and_inspect(layout, saved, tmp_path):
    found = report("check", saved / f"{layout}2")
    assert (found["status"], found["findings"], found["notes"]) == (0, [], [])
    found = report("inspect", saved / f"{layout}2")
    assert (found["format"], found["optimizer"]["steps"]) == (f"pytorch-{layout}", [2])
    assert "is not Megatron's" in command("repair", saved / f"{layout}2", tmp_path / "out").stderr

    def work():
        job = new_job(steps=1)
        job.model.block[0].bias.data[0] = torch.nan
        job.optimizers[0].state[job.model.head.weight]["exp_avg_sq"][0] = -1
        pytorch.save(tmp_path, **job.parts, layout=layout)

    on_ranks(1, work)
    kinds = [each["kind"] for each in report("check", tmp_path)["findings"]]
    assert kinds == ["not-finite", "negative-second-moment"]


def test_diff_across_layouts(saved):
    found = report("diff", saved / "sharded2", saved / "full2")
    assert (found["status"], found["differences"], found["tensors"]) == (0, [], 25)
    keys = {
        each["key"] for each in report("diff", saved / "sharded2", saved / "full3")["differences"]
    }
    moment, step = "optimizer.state.exp_avg.model.block.0.weight", "state.block.0.weight.step"
    assert {"model.block.0.weight", moment, f"optimizer.settings.{step}"} < keys
