"""`rollback`: where it goes, and when it changes nothing."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from commands import refusal, report, run
from histories import SHARD, History, snapshot
from states import flip, stale

from megatron_ckpt_fix.offline.reader.files import sha256_of
from megatron_ckpt_fix.runtime.paths import LATEST_TRAIN_STATE, TRACKER, TRAIN_STATE

STYLES = ["lm", "bridge", "verl", "legacy"]
OTHER = "non_persistent"
rare = pytest.mark.full("a rarer case")


def unchanged(root, *flags):
    before = snapshot(root)
    found = report("rollback", root, *flags)
    assert snapshot(root) == before
    return found


def refused(root, *flags):
    before = snapshot(root)
    line = refusal("rollback", root, *flags)
    assert snapshot(root) == before
    return line


def gone_to(root, *flags):
    """The iteration, once a second call has found nothing more to do."""
    found = report("rollback", root, *flags)
    assert (found["status"], found["outcome"]) == (0, "rolled-back")
    again = unchanged(root, *flags)
    assert (again["outcome"], again["checkpoint"]) == ("unchanged", found["checkpoint"])
    return found["iteration"]


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.sample(records=[True], style=["verl", "legacy"])
def test_from_whole_to_nothing_whole(tmp_path, style, records):
    history = History(tmp_path, 2, 4, 6, style=style, records=records)
    found = unchanged(tmp_path)
    assert (found["status"], found["outcome"], found["iteration"]) == (0, "unchanged", 6)
    history.spoil(6)
    history.spoil(4)
    found = report("rollback", tmp_path)
    assert (found["status"], found["iteration"], found["steps_lost"]) == (0, 2, 4)
    assert history.tracked() == {2} and len(found["problems"]) == 2
    assert found["ancestry_known"] == records != ("ancestry is unknown" in str(found["notes"]))
    assert found["set_aside"] == {
        str(old): str(tmp_path / f"set_aside.1.{old.name}") for old in map(history.folder, (6, 4))
    }
    assert all(map(os.path.isdir, found["set_aside"].values()))
    history.spoil(2)
    found = unchanged(tmp_path)
    assert (found["status"], found["outcome"], found["checkpoint"]) == (1, "nothing-whole", None)


HARMS = {
    "a missing shard": lambda folder: (folder / SHARD).unlink(),
    "a short shard": lambda folder: os.truncate(folder / SHARD, 100),
    "a foreign shard": lambda f: shutil.copy(f / "__0_0.distcp", f / SHARD),
    "a garbled index": lambda folder: flip(folder / ".metadata", 200),
    "no metadata.json": lambda folder: (folder / "metadata.json").unlink(),
    "a garbled common.pt": lambda folder: flip(folder / "common.pt", 100),
    "no train state": lambda folder: (folder / TRAIN_STATE).unlink(),
    "a garbled train state": lambda folder: flip(folder / TRAIN_STATE, 100),
    "an empty config": lambda folder: (folder / "run_config.yaml").write_text(""),
    "gone": shutil.rmtree,
    "emptied": lambda folder: [path.unlink() for path in folder.iterdir()],
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.sample(harm=["a garbled train state"])
def test_each_kind_of_damage(tmp_path, harm):
    history = History(tmp_path, 2, 4, style="bridge")
    HARMS[harm](history.folder(4))
    status, out, _ = run("rollback", tmp_path)
    assert (status, history.tracked()) == (0, {2})
    assert out.startswith(f"Found: {history.folder(4)}") and out.endswith("2 steps are lost.\n")


@pytest.mark.parametrize("lost", ["mp_rank_01", "mp_rank_00/distrib_optim.pt"])
@rare
def test_files_that_a_legacy_save_of_stock_lacks(tmp_path, lost):
    history = History(tmp_path, 2, 4, style="legacy", records=False)
    (history.folder(4) / lost).rename(tmp_path / "elsewhere")
    assert gone_to(tmp_path) == 2


@rare
def test_bad_values_are_no_damage(tmp_path):
    history, state = History(tmp_path, 2), stale()
    state["w"][0, 0] = torch.nan
    history.save(4, state=state)
    assert run("check", tmp_path)[0] == 1 and unchanged(tmp_path)["iteration"] == 4


@rare
def test_a_manifest_proves_damage_only_if_it_is_this_saves(tmp_path):
    folder = History(tmp_path, 2, 4, records=False).folder(4)
    files = {".metadata": "old", SHARD: "other"}
    (folder / "integrity.json").write_text(json.dumps({"files": files}))
    assert "left from an older save" in refused(tmp_path)
    files[".metadata"] = sha256_of(folder / ".metadata")
    (folder / "integrity.json").write_text(json.dumps({"files": files}))
    assert gone_to(tmp_path) == 2


@pytest.mark.parametrize("style", ["bridge", "verl"])
@pytest.mark.sample(style=["bridge"])
def test_it_never_picks_an_abandoned_branch_unasked(tmp_path, style):
    history = History(tmp_path, 2, 4, 8, style=style)
    assert gone_to(tmp_path, "--to", 2) == 2
    history.resume(2)
    history.save(6)
    history.spoil(6)
    assert gone_to(tmp_path) == 2 and history.folder(4).exists()
    assert gone_to(tmp_path, "--to", 8) == 8 and history.tracked() == {8}


@rare
def test_verls_steps_from_before_the_fixes_are_ancestors(tmp_path):
    History(tmp_path, 2, style="verl", records=False)
    History(tmp_path, 4, style="verl").spoil(4)
    found = report("rollback", tmp_path)
    assert (found["iteration"], found["ancestry_known"]) == (2, False)


@rare
def test_verls_hugging_face_weights_are_only_measured(tmp_path):
    weights = History(tmp_path, 2, 4, style="verl").folder(4) / "actor/hf/model.safetensors"
    weights.parent.mkdir()
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 8]}}).encode()
    weights.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert "Hugging Face model, and was not read" in unchanged(tmp_path)["notes"][0]
    os.truncate(weights, weights.stat().st_size - 1)
    assert gone_to(tmp_path) == 2


@rare
def test_verls_untracked_step_needs_its_loaders_state(tmp_path):
    history = History(tmp_path, 2, 4, style="verl")
    (history.folder(4) / "data.pt").unlink()
    assert unchanged(tmp_path)["iteration"] == 4
    (tmp_path / TRACKER).unlink()
    assert gone_to(tmp_path) == 2


@pytest.mark.parametrize("records", [True, False])
@rare
def test_an_ancestor_without_an_optimizer_is_passed_over(tmp_path, records):
    history = History(tmp_path, 2, records=records)
    history.save(4, has_optimizer=False)
    history.save(6)
    history.spoil(6)
    assert gone_to(tmp_path) == 2 and history.folder(4).exists()


@pytest.mark.parametrize("trouble", ["missing", "garbled", "behind"])
@pytest.mark.sample(trouble=["missing"])
def test_trackers_are_put_in_order(tmp_path, trouble):
    history = History(tmp_path, 2, 4, style="bridge")
    (tmp_path / TRACKER).write_text("2")
    for name in (TRACKER, LATEST_TRAIN_STATE):
        if trouble == "missing":
            (tmp_path / name).unlink()
        elif trouble == "garbled":
            (tmp_path / name).write_text("")
    assert gone_to(tmp_path) == 4 and history.tracked() == {4}


@pytest.mark.parametrize(("persistent", "outcome"), [(6, "unchanged"), (3, "rolled-back")])
def test_trackers_that_disagree_count_only_if_one_could_win(tmp_path, persistent, outcome):
    history = History(tmp_path, style="bridge")
    for iteration, home in sorted([(2, OTHER), (4, OTHER), (persistent, "")]):
        history.save(iteration, home)
    (tmp_path / OTHER / TRACKER).write_text("2")  # As a kill in a rollback leaves it.
    found = report("rollback", tmp_path)
    assert (found["outcome"], found["iteration"]) == (outcome, max(persistent, 4))
    assert unchanged(tmp_path)["outcome"] == "unchanged"


@rare
def test_a_train_state_that_an_earlier_loop_left_does_not_win(tmp_path):
    History(tmp_path, 2, style="bridge")
    history = History(tmp_path, 4)
    assert gone_to(tmp_path) == 4 and history.tracked() == {4}


@rare
def test_unclear_ancestry_needs_a_number(tmp_path):
    History(tmp_path, 2, 8, 4, records=False)
    (tmp_path / TRACKER).unlink()
    assert "--to N" in refused(tmp_path)
    assert gone_to(tmp_path, "--to", 4) == 4


@pytest.mark.parametrize("home", [OTHER, "../apart"])
@pytest.mark.sample(home=[OTHER])
def test_non_persistent_checkpoints(tmp_path, home):
    history = History(tmp_path / "run", 2, style="bridge")
    flags = [] if home == OTHER else ["--non-persistent", tmp_path / "apart"]
    history.save(3, home)
    history.save(4)
    history.save(5, home)
    assert unchanged(history.root, *flags)["iteration"] == 5
    history.spoil(5, home)
    history.spoil(4)
    assert gone_to(history.root, *flags) == 3
    assert (history.tracked(), history.tracked(home)) == ({2}, {3})
    assert gone_to(history.root, "--to", 2, *flags) == 2 and not history.tracked(home)
    assert gone_to(history.root, "--to", 3, *flags) == 3


@rare
def test_a_number_that_is_of_no_use(tmp_path):
    History(tmp_path, 2, 4).spoil(2)
    assert "has no iteration 3. It has 4, 2" in refused(tmp_path, "--to", 3)
    assert unchanged(tmp_path, "--to", 2)["status"] == 1
    assert "does not exist" in refusal("rollback", tmp_path / "typo", "--to", 2)


@rare
def test_a_renamed_folder_cannot_be_tracked(tmp_path):
    history = History(tmp_path, 2, 4, style="bridge")
    history.folder(2).rename(history.folder(3))
    assert "holds step 2" in refused(tmp_path, "--to", 3)


@rare
def test_release(tmp_path):
    History(tmp_path, 2, 4, style="bridge").folder(4).rename(tmp_path / "release")
    state = {"step": torch.tensor(4), "release": torch.tensor(True)}
    torch.save(state, tmp_path / LATEST_TRAIN_STATE)
    (tmp_path / TRACKER).write_text("release")
    assert unchanged(tmp_path)["checkpoint"] == str(tmp_path / "release")
    (tmp_path / "release" / SHARD).unlink()
    assert unchanged(tmp_path)["status"] == 1


def test_a_first_launch_with_no_save(tmp_path):
    assert run("rollback", tmp_path / "a/b")[0] == 0 and not (tmp_path / "a").exists()
    assert unchanged(tmp_path)["outcome"] == "first-launch"
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "iter_0000002/.ckpt-fix.staging-0").mkdir(parents=True)
    assert unchanged(tmp_path)["outcome"] == "first-launch"


@pytest.mark.parametrize(
    ("style", "records", "lost"),
    [
        ("lm", False, ["metadata.json"]),
        ("bridge", True, [TRAIN_STATE]),
        ("bridge", False, [TRAIN_STATE]),
        ("bridge", False, [TRAIN_STATE, "run_config.yaml"]),
        ("verl", True, ["data.pt"]),
    ],
)
@pytest.mark.sample(records=[True])
def test_a_first_save_that_was_cut_off(tmp_path, style, records, lost):
    history = History(tmp_path, 2, style=style, records=records)
    for path in (
        *(history.folder(2) / name for name in lost),
        *filter(Path.is_file, tmp_path.iterdir()),
    ):
        path.unlink()
    found = unchanged(tmp_path)
    assert (found["status"], found["outcome"]) == (0, "first-launch")


def test_a_last_damaged_save_without_a_tracker_is_no_first_launch(tmp_path):
    History(tmp_path, 2, records=False).spoil(2)
    (tmp_path / TRACKER).unlink()
    assert unchanged(tmp_path)["status"] == 1


def test_paths_that_are_no_run(tmp_path):
    history = History(tmp_path / "run", 2)
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    assert "is one checkpoint" in refused(history.folder(2))
    assert "is not a run's folder" in refused(tmp_path)
    assert "is a file" in refusal("rollback", history.root / TRACKER)
    assert "not a path" in refusal("rollback", "s3://bucket/run")
    assert "does not exist" in refusal("rollback", tmp_path / "link/run")
    assert "holds checkpoints" in refusal(
        "rollback", tmp_path / "x", "--non-persistent", history.root
    )


@rare
def test_frameworks_with_trackers_of_their_own_are_left_alone(tmp_path):
    History(tmp_path / "skyrl", 2, 4, style="verl").spoil(4)
    (tmp_path / "skyrl" / TRACKER).rename(tmp_path / "skyrl/latest_ckpt_global_step.txt")
    (tmp_path / "swift").mkdir()
    History(tmp_path / "swift/checkpoint-2", 2)
    for name in ("skyrl", "swift"):
        found = unchanged(tmp_path / name)
        assert found["status"] == 0 and "nothing was verified" in found["notes"][0]


@rare
def test_another_format_is_used_only_if_it_is_tracked_or_named(tmp_path):
    history = History(tmp_path, 2, 4, records=False)
    for name in ("metadata.json", "common.pt"):
        (history.folder(2) / name).unlink()
    history.spoil(4)
    assert "--to 2" in refused(tmp_path)
    assert gone_to(tmp_path, "--to", 2) == 2
    assert "was not verified" in unchanged(tmp_path)["notes"][0]


@rare
def test_a_newer_format_or_a_broken_link_is_no_proof(tmp_path):
    folder = History(tmp_path, 2, 4).folder(4)
    (folder / "ckpt_fix.json").write_text('{"version": 2}')
    assert "newer" in refused(tmp_path)
    (folder / "ckpt_fix.json").unlink()
    (folder / SHARD).unlink()
    (folder / SHARD).symlink_to("/unmounted/shard")
    assert "is a link" in refused(tmp_path)


def test_a_read_error_is_no_proof(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    History(tmp_path, 2, 4)
    monkeypatch.setattr(os, "pread", fail)
    assert "Input/output error" in refused(tmp_path)
