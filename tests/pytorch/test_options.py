"""`frozen`, `keep`, `grow`, `weights_only` and what goes along; and all else that does not fit."""

import argparse
import fractions

import pytest
import torch
from plain_jobs import (
    LAYOUTS,
    is_verified,
    new_job,
    on_ranks,
    refused,
    said,
    save,
    snapshot,
    warnings,
)
from torch import nn

from megatron_ckpt_fix import CheckpointFixError, allow_globals, pytorch
from megatron_ckpt_fix.selftest.plain_job import Model

pytestmark = pytest.mark.job

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def with_frozen_block(seed):
    torch.manual_seed(seed)
    model = Model()
    model.block[3].requires_grad_(False)
    return model


@both_layouts
def test_frozen_prefixes(layout, tmp_path):
    def work():
        with pytest.raises(CheckpointFixError, match=r"block\.0\.weight out of the checkpoint"):
            save(tmp_path, layout=layout, frozen="block.0")
        saved = save(tmp_path, "fsdp2", layout, with_frozen_block(5), frozen=["block.3."])
        job = new_job("fsdp2", model=with_frozen_block(5))
        pytorch.load(tmp_path, **job.parts)
        assert snapshot(job) == saved and is_verified()
        pytorch.load(tmp_path, **new_job("fsdp2", model=with_frozen_block(6)).parts)
        return warnings()

    (warning,) = on_ranks(2, work)[0]
    assert "weights differ (block.3.weight, block.3.bias)" in warning


@both_layouts
def test_kept_prefixes(layout, tmp_path):
    def work():
        saved = save(tmp_path, "fsdp2", layout, Model(has_spare=True))
        model = Model()
        model.new = nn.Linear(5, 5)
        job = new_job("fsdp2", model=model, steps=1)
        before = snapshot(job)
        refused(
            r"Missing from the checkpoint: new\.bias, new\.weight\. Not in the model: spare",
            job,
            tmp_path,
        )
        refused("keep='blo' matches no name", job, tmp_path, keep="blo")
        pytorch.load(tmp_path, **job.parts, keep=["new", "spare", "block.3", "head"])
        kept = "new", "block.3", "embedding"  # The last is tied to the head.
        assert snapshot(job) == {k: (before if k.startswith(kept) else saved)[k] for k in before}
        assert is_verified()
        return said

    assert "(kept or grown)" in on_ranks(2, work)[0][-1]


@both_layouts
def test_growing(layout, tmp_path):
    def work():
        saved, job = save(tmp_path, "fsdp2", layout), new_job("fsdp2", model=Model(30))
        initial = snapshot(job)["embedding.weight"]
        refused(r"embedding.weight \(saved \[11, 3\], the model's \[30, 3\]\)", job, tmp_path)
        refused("Of another shape", new_job("fsdp2", model=Model(5)), tmp_path, grow="embedding")
        pytorch.load(tmp_path, **job.parts, grow="embedding.weight")
        saved["embedding.weight"] += initial[11:]
        for moment in ("exp_avg", "exp_avg_sq"):
            saved[f"embedding.weight {moment}"] += [[0, 0, 0]] * 19
        assert snapshot(job) == saved and is_verified()
        job.train_step(3)

    on_ranks(3, work)


@both_layouts
def test_the_optimizer_restarts_only_when_asked(layout, tmp_path):
    def work():
        saved = save(tmp_path, "ddp", layout, optimizer=None, scheduler=None, data=None)
        job = new_job("ddp")
        refused("holds no optimizer state", job, tmp_path, scheduler=None, data=None)
        refused("no state for `scheduler`", job, tmp_path)
        refused("no state for `data`", job, tmp_path, scheduler=None)
        fresh, streams = snapshot(job), torch.get_rng_state()
        assert pytorch.load(tmp_path, **job.parts, weights_only=True).components == ("model",)
        assert snapshot(job) == {key: (saved if "." in key else fresh)[key] for key in fresh}
        assert torch.equal(streams, torch.get_rng_state()) and is_verified()

    on_ranks(2, work)


def test_what_is_not_the_same_job(tmp_path):
    def work():
        save(tmp_path)
        job = new_job()
        params, alone = list(job.model.parameters()), {"scheduler": None}
        adam, halves = torch.optim.AdamW, [{"params": params[:2]}, {"params": params[2:]}]
        refused(
            "another kind of optimizer", job, tmp_path, optimizer=torch.optim.SGD(params), **alone
        )
        refused("only the checkpoint's optimizer trains", job, tmp_path, optimizer=adam(params[1:]))
        refused("AdamW, not Adamax", job, tmp_path, optimizer=torch.optim.Adamax(params), **alone)
        refused("KeyError", job, tmp_path, data=torch.amp.GradScaler("cpu"))
        refused("no group in the checkpoint", job, tmp_path, optimizer=adam(halves))
        refused("that the model does not", job, tmp_path, optimizer=adam(Model().parameters()))
        other = torch.optim.lr_scheduler.StepLR(job.optimizers[0], 1)
        refused("of scheduler: CosineAnnealingLR, not StepLR", job, tmp_path, scheduler=other)
        refused("no state for `scaler`", job, tmp_path, scaler=torch.amp.GradScaler("cpu"))
        refused("a list has no `load_state_dict`", job, tmp_path, data=[1])
        refused("does not exist", job, tmp_path / "nowhere")
        refused("is not a checkpoint", job, tmp_path.parent)
        with torch.device("meta"):
            empty = Model()
        refused("on the meta device", job, tmp_path, model=empty)

    on_ranks(1, work)


@both_layouts
def test_tied_weights(layout, tmp_path):
    def untied():
        model = Model()
        model.head.weight = nn.Parameter(torch.rand(11, 3))
        return model

    def work():
        saved, job = save(tmp_path, layout=layout), new_job(model=untied())
        pytorch.load(tmp_path, job.model)
        assert job.model.head.weight.tolist() == saved["embedding.weight"]
        save(tmp_path, layout=layout, model=untied())
        refused("ties embedding.weight, head.weight, which differ", new_job(), tmp_path)

    on_ranks(1, work)


def test_what_goes_along(tmp_path):
    (tmp_path / "hub").mkdir()
    for name in ("tokenizer.json", "merges.txt", "model.safetensors", "notes.md"):
        (tmp_path / "hub" / name).write_text(name)

    def work():
        folder, config = tmp_path / "run", argparse.Namespace(lr=0.1, data=tmp_path / "d")
        files = [tmp_path / "hub", tmp_path / "hub" / "notes.md"]
        save(folder, layout="full", extra={"step": 2}, config=config, files=files)
        assert {"tokenizer.json", "merges.txt", "notes.md"} < {f.name for f in folder.iterdir()}
        restored = pytorch.load(folder, Model(), extra={"step": 0, "best": 9})
        assert restored.extra == {"step": 2, "best": 9}
        assert restored.config == {"lr": 0.1, "data": str(tmp_path / "d")}
        for file in folder.glob("*.pt"):
            torch.load(file, weights_only=True)  # numpy's state too.
        for bad, words in (
            ({"files": tmp_path / "hub" / "model.safetensors"}, "needs the name"),
            ({"files": tmp_path / "nowhere"}, "does not exist"),
            ({"config": {"f": print}}, "JSON cannot hold"),
            ({"layout": "zip"}, "choose 'sharded' or 'full'"),
            ({"extra": 3}, "give a dict"),
        ):
            with pytest.raises(CheckpointFixError, match=words):
                save(folder, **bad)
        (folder / "mine.txt").touch()
        save(folder)
        left = {file.name for file in folder.iterdir()}
        assert {"mine.txt", "notes.md"} < left and not left & {"model.safetensors", "optimizer.pt"}
        with pytest.raises(CheckpointFixError, match="another program's"):
            save(tmp_path / "hub")

    on_ranks(1, work)


def test_what_is_left_out_of_a_load_is_not_claimed(tmp_path):
    def work():
        pytorch.save(tmp_path, **(job := new_job(steps=1, precision="fp16")).parts)
        pytorch.load(tmp_path, job.model, job.optimizers)
        return said[-1].partition("Not compared: ")[2].partition(". Loaded from")[0]

    left_out = "data position (not loaded), scheduler (not loaded), loss scale (not loaded)"
    left_out += ", data (no loader of Megatron's feeds this job)"
    assert on_ranks(1, work) == [left_out]


def test_a_shard_in_extra_is_refused(tmp_path):
    def work():
        job = new_job("fsdp2")
        with pytest.raises(CheckpointFixError, match="holds a DTensor"):
            pytorch.save(tmp_path, job.model, extra={"average": job.model.state_dict()})

    on_ranks(2, work)


def test_a_refusal_without_a_process_group(tmp_path):
    with pytest.raises(CheckpointFixError, match="does not exist"):
        pytorch.load(tmp_path / "nowhere", Model())


def test_pickles_are_restricted(tmp_path):
    def work():
        save(tmp_path, extra={"share": fractions.Fraction(1, 3)})
        assert "a load will refuse" in warnings()[0]
        refused("ALLOW=fractions.Fraction", new_job(), tmp_path)
        allow_globals(fractions.Fraction)
        assert pytorch.load(tmp_path, Model()).extra["share"] * 3 == 1

    on_ranks(1, work)
