"""The step folders and the counters of verl, NeMo-RL, SkyRL, slime and ms-swift."""

import argparse
import json
import os
import shutil

import pytest
import torch
from commands import differences, findings, refusal, report, run
from states import BUCKET, bucket, common, flip, random, save, stale

from megatron_ckpt_fix.offline.reader import step_folders
from tools.synthetic import write

TRACKER = "latest_checkpointed_iteration.txt"
PARTS = ["extra/dist_ckpt", "model/dist_ckpt", "optimizer/dist_ckpt"]


def without_loop(**changes):
    return {"optimizer": common(**changes)["optimizer"], "lr_scheduler": {"num_steps": 7}}


def verl_role(folder, parts=PARTS):
    master = random(64, 8)
    moments = {BUCKET + name: bucket([master**2], 2) for name in ("exp_avg", "exp_avg_sq")}
    contents = {
        "extra/dist_ckpt": ({"rng_state/shard_0_1": [{"seed": 1}]}, {}),
        "model/dist_ckpt": ({"w": master.bfloat16()}, {}),
        "optimizer/dist_ckpt": (
            {BUCKET + "param": bucket([master], 2), **moments},
            without_loop(format="dp_reshardable"),
        ),
    }
    for part in parts:
        write(folder / part, *contents[part])
    for part in (*PARTS, "model/huggingface"):  # verl makes them whether it uses them or not.
        (folder / part).mkdir(parents=True, exist_ok=True)
    listed = {part: {"path": part, "format": "megatron_dist_checkpoint"} for part in parts}
    (folder / "ckpt_contents.json").write_text(json.dumps({"contents": listed}))
    return folder


def checked(folder):
    """The kinds of each checkpoint's findings, by its path below the folder."""
    found = report("check", folder)
    assert found["findings"] == [each for part in found["checkpoints"] for each in part["findings"]]
    assert found["status"] == bool(found["findings"])
    return {
        os.path.relpath(part["path"], folder): [each["kind"] for each in part["findings"]]
        for part in found["checkpoints"]
    }


def test_each_part_of_verls_actor_and_critic(tmp_path):
    for role in ("actor", "critic"):
        verl_role(tmp_path / role)
    expected = {f"{role}/{part}": [] for role in ("actor", "critic") for part in PARTS}
    assert checked(tmp_path) == expected
    shown = report("inspect", tmp_path / "actor")["checkpoints"]
    assert [part["optimizer"] and part["optimizer"]["steps"] for part in shown] == [
        None,
        None,
        [100],
    ]
    listed = report("inspect", tmp_path / "actor", "--keys", "w")
    assert [len(part["tensors"]) for part in listed["checkpoints"]] == [0, 1, 0]
    assert (listed["status"], run("inspect", tmp_path, "--keys", "typo")[0]) == (0, 1)

    flip(tmp_path / "critic/model/dist_ckpt/__0_0.distcp", 1000)
    assert checked(tmp_path) == expected | {"critic/model/dist_ckpt": ["damaged"]}
    assert run("check", tmp_path)[1].endswith("6 checkpoints, 1 with findings.\n")


def test_verls_tracker_and_hugging_face_weights(tmp_path):
    for step in (5, 10):
        role = verl_role(tmp_path / f"global_step_{step}/actor", ["optimizer/dist_ckpt"])
    (role / "model/huggingface/model.safetensors").touch()
    assert len(checked(tmp_path)) == 2
    (tmp_path / TRACKER).write_text("10")
    assert checked(tmp_path) == {"global_step_10/actor/optimizer/dist_ckpt": []}
    (note,) = report("check", tmp_path)["notes"]
    assert note.endswith("huggingface is a Hugging Face model, and was not read.")


@pytest.mark.parametrize("mishap", ["removed", "not begun", "not finished"])
def test_a_lost_part_is_not_passed_over(tmp_path, mishap):
    part = verl_role(tmp_path / "actor") / "optimizer/dist_ckpt"
    if mishap == "not finished":
        (part / "metadata.json").unlink()
    else:
        shutil.rmtree(part)
    if mishap == "not begun":
        part.mkdir()
        (tmp_path / "actor/ckpt_contents.json").unlink()
    assert checked(tmp_path) == {f"actor/{each}": [] for each in PARTS} | {
        "actor/optimizer/dist_ckpt": ["damaged"]
    }
    status, out, err = run("inspect", tmp_path)
    assert status == 2 and "model/dist_ckpt" in out and str(part) in err


@pytest.mark.parametrize("text", ["", "[]", '{"contents": {"a": 1}}'])
def test_a_garbled_list_of_contents(tmp_path, text):
    (verl_role(tmp_path) / "ckpt_contents.json").write_text(text)
    assert checked(tmp_path)["ckpt_contents.json"] == ["damaged"]


@pytest.mark.parametrize("inside", ["actor/dist_ckpt", "policy"], ids=["older verl", "SkyRL"])
def test_one_checkpoint_among_other_files(tmp_path, inside):
    folder = save(tmp_path / inside, stale(), without_loop())
    (tmp_path / "data").mkdir()
    (tmp_path / "data/metadata.json").write_text("{}")
    (tmp_path / "data/loop").symlink_to(tmp_path)
    assert checked(tmp_path) == {inside: ["stale-weights"]}
    assert "checkpoints" not in report("check", folder)
    assert str(folder) in refusal("diff", tmp_path, folder)
    assert str(folder) in refusal("repair", tmp_path, tmp_path.parent / "out")


def test_nemo_rl(tmp_path):
    weights = tmp_path / "step_20/policy/weights"
    folder = save(weights / "iter_0000000", stale(), common(iteration=0))
    assert "No tracker names" in report("check", tmp_path / "step_20")["notes"][0]
    (weights / TRACKER).write_text("0")
    assert report("repair", weights, tmp_path / "out")["status"] == 0
    assert list(differences(folder, tmp_path / "out")) == ["w"]
    shutil.rmtree(folder)
    assert checked(tmp_path / "step_20") == {"policy/weights": ["damaged"]}


def test_ms_swift_with_safetensors(tmp_path):
    for step in (2, 10):
        folder = tmp_path / f"checkpoint-{step}"
        save(folder / f"iter_{step:07}", shared=common((step,), step))
        (folder / TRACKER).write_text(str(step))
        (folder / "model.safetensors").touch()
    (tmp_path / "last-checkpoint").symlink_to(folder)
    assert list(checked(tmp_path)) == ["checkpoint-2/iter_0000002", "checkpoint-10/iter_0000010"]
    for file in (folder / "iter_0000010").iterdir():
        file.unlink()
    args = argparse.Namespace(save_safetensors=True, no_save_optim=False)
    torch.save({"args": args}, folder / "iter_0000010/common.pt")
    assert "unfinished" in findings(folder)["damaged"]
    args.no_save_optim = True
    torch.save({"args": args}, folder / "iter_0000010/common.pt")
    assert "saved as safetensors" in refusal("check", folder)
    assert checked(tmp_path) == {"checkpoint-2/iter_0000002": []}


def test_the_search_is_bounded(tmp_path, monkeypatch):
    save(tmp_path / "a/b/c/d/e")
    assert "is not a checkpoint" in refusal("check", tmp_path)
    assert checked(tmp_path / "a") == {"b/c/d/e": []}
    monkeypatch.setattr(step_folders, "_MOST_FOLDERS", 2)
    assert "too many folders" in refusal("check", tmp_path / "a")


@pytest.mark.parametrize(
    ("steps", "iteration", "consumed", "scheduled", "expected"),
    [
        pytest.param((40,), 0, None, None, [], id="NeMo-RL"),
        pytest.param((40,), 9, 0, 333, [], id="slime, with batches of several sizes"),
        pytest.param((40,), 9, 72, 320, [], id="several updates in an iteration"),
        pytest.param((40, 3), 0, 0, 320, ["steps-disagree"], id="one group's step was reset"),
        pytest.param((3,), 40, 320, 320, ["step-far-from-iteration"], id="reset by a resume"),
        pytest.param((320,), 40, 320, 320, ["step-far-from-iteration"], id="multiplied"),
    ],
)
def test_updates_against_iterations(tmp_path, steps, iteration, consumed, scheduled, expected):
    shared = common(steps, iteration, consumed_train_samples=consumed, global_batch_size=8)
    folder = save(tmp_path / "c", shared=shared | {"opt_param_scheduler": {"num_steps": scheduled}})
    assert list(findings(folder)) == expected
