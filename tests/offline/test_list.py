import faulthandler
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import refusal, report, run
from saving_job import Job, name, spoil

from megatron_ckpt_fix.offline import processes
from megatron_ckpt_fix.offline.limits import PastLimit
from megatron_ckpt_fix.offline.runs import survey
from megatron_ckpt_fix.offline.runs.folder import open_run
from megatron_ckpt_fix.offline.workers import isolated
from megatron_ckpt_fix.runtime.disk.rollback import roll_back
from megatron_ckpt_fix.runtime.paths import ANCESTRY, LATEST_TRAIN_STATE, STAGING, TRACKER

SAMPLES = Path(__file__).parents[1] / "samples"


def column(root, key, *flags):
    return {row["iteration"]: row[key] for row in report("list", root, *flags)["iterations"]}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_a_row_has_every_column(tmp_path):
    Job(tmp_path).save(10, optimizer=False).save(20)
    found = report("list", tmp_path)
    first, last = found["iterations"]
    assert (found["status"], found["tracked"]) == (0, str(tmp_path / name(20)))
    assert first["time"] < last.pop("time")
    assert (first["optimizer"], first["parent"]["state"]) == (False, "none")
    assert last == {
        "path": str(tmp_path / name(20)),
        "iteration": 20,
        "persistent": True,
        "bytes": size_of(tmp_path / name(20)),
        "parent": {"path": str(tmp_path / name(10)), "state": "there"},
        "optimizer": True,
        "health": "whole",
        "reason": "",
        "standing": "tracked",
        "trackers": [str(tmp_path / TRACKER)],
        "link": None,
    }
    words = run("list", tmp_path)[1].splitlines()[2].split()
    assert [words[0], *words[-4:]] == [name(20), name(10), "yes", "whole", "tracked"]


def test_standings_follow_a_rollback(tmp_path):
    Job(tmp_path).save(10, 20).save(30, track=False)
    assert column(tmp_path, "standing") == {10: "ancestor", 20: "tracked", 30: "untracked"}
    folder = open_run(str(tmp_path))
    roll_back(folder, folder.save_at(tmp_path / name(10)))
    assert column(tmp_path, "standing") == {10: "tracked", 20: "abandoned", 30: "abandoned"}


def test_a_new_branch_abandons_the_old_one(tmp_path):
    Job(tmp_path).save(10, 20, 30)
    Job(tmp_path, resume=10).save(25).save(27, track=False)
    expected = {10: "ancestor", 20: "abandoned", 25: "tracked", 27: "untracked", 30: "abandoned"}
    assert column(tmp_path, "standing") == expected


def test_saves_without_a_record_have_unknown_ancestry(tmp_path):
    Job(tmp_path, stock=True).save(10, optimizer=False).save(20, 40)
    Job(tmp_path, resume=20).save(30)
    assert column(tmp_path, "standing") == {
        10: "unknown",
        20: "unknown",
        30: "tracked",
        40: "unknown",
    }
    assert column(tmp_path, "optimizer") == {10: False, 20: True, 30: True, 40: True}
    assert "The ancestry is unknown" in run("list", tmp_path)[1]


def test_a_parent_may_be_gone_or_replaced(tmp_path):
    Job(tmp_path).save(10, 20, 30)
    shutil.rmtree(tmp_path / name(20))
    assert column(tmp_path, "parent")[30]["state"] == "gone"
    Job(tmp_path, resume=10).save(20)
    assert f"{name(20)} (replaced)" in run("list", tmp_path)[1]


@pytest.mark.parametrize("home", ["non_persistent", "../scratch"])
def test_non_persistent_checkpoints_are_listed(tmp_path, home):
    root = tmp_path / "run"
    Job(root).save(10).save(15, home=home)
    flags = ["--non-persistent", root / home] if ".." in home else []
    assert column(root, "persistent", *flags) == {10: True, 15: False}
    assert report("list", root, *flags)["tracked"] == str((root / home / name(15)).resolve())


def test_a_tracked_folder_that_is_gone_has_a_row(tmp_path):
    Job(tmp_path).save(10, 20)
    shutil.rmtree(tmp_path / name(20))
    assert column(tmp_path, "health") == {10: "whole", 20: "gone"}
    assert column(tmp_path, "standing") == {10: "ancestor", 20: "tracked"}
    assert report("list", tmp_path)["status"] == 1


@pytest.mark.parametrize(("text", "word"), [(None, "missing"), ("", "empty"), ("x", "garbled")])
def test_a_bad_tracker_is_a_problem(tmp_path, text, word):
    Job(tmp_path).save(10, 20)
    (tmp_path / TRACKER).unlink() if text is None else (tmp_path / TRACKER).write_text(text)
    found = report("list", tmp_path)
    assert (found["status"], found["tracked"]) == (1, None)
    assert found["problems"] == [f"{tmp_path / TRACKER} is {word}"]
    assert len(found["iterations"]) == 2


def test_trackers_that_disagree_are_noted(tmp_path):
    Job(tmp_path).save(10, 20)
    (tmp_path / TRACKER).write_text("10")
    torch.save({"step": torch.tensor(20)}, tmp_path / LATEST_TRAIN_STATE)
    assert "disagree" in report("list", tmp_path)["notes"][0]


def test_the_release_has_a_row(tmp_path):
    Job(tmp_path, stock=True).save(1)
    (tmp_path / name(1)).rename(tmp_path / "release")
    (tmp_path / TRACKER).write_text("release")
    assert column(tmp_path, "standing") == {None: "tracked"}
    assert column(tmp_path, "health") == {None: "whole"}


def test_leftovers_are_shown_with_their_sizes(tmp_path):
    Job(tmp_path).save(10)
    files = {
        f"{name(10)}/{STAGING}1/__0_0.distcp": 3,
        f"{name(20)}/{STAGING}2/__0_0.distcp": 5,
        f".ckpt-fix.{TRACKER}": 7,
        f"set_aside.1.{name(30)}/common.pt": 11,
    }
    for path, size in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(bytes(size))
    shutil.copytree(SAMPLES / "interrupted-v1", tmp_path / name(40))
    found = report("list", tmp_path)
    sizes = {each["kind"]: each["bytes"] for each in found["leftovers"]}
    assert sizes == {"staging": 3, "unfinished": 5, "temporary": 7, "set-aside": 11}
    assert column(tmp_path, "health") == {10: "whole", 20: "unfinished", 40: "interrupted"}
    assert found["status"] == 0
    assert run("list", tmp_path)[1].count("killed or still running") == 2


def test_one_bad_iteration_hides_no_other(tmp_path):
    Job(tmp_path).save(10, 20, 30, 40)
    spoil(tmp_path / name(20))
    (tmp_path / name(30) / ANCESTRY).write_text("{")
    (tmp_path / name(5)).symlink_to("unmounted\x1b[2J")
    expected = {5: "unreadable", 10: "whole", 20: "damaged", 30: "whole", 40: "whole"}
    assert column(tmp_path, "health") == expected
    status, out, _ = run("list", tmp_path)
    assert status == 1 and "\x1b" not in out and r"unmounted\x1b[2J" in out


def test_large_indexes_are_checked_as_small_ones_are(tmp_path, monkeypatch):
    Job(tmp_path).save(10, 20)
    spoil(tmp_path / name(10))
    in_batches = report("list", tmp_path)
    monkeypatch.setattr(survey, "_SMALL_INDEX", 0)
    assert report("list", tmp_path) == in_batches


def test_a_task_that_ends_its_batch_is_blamed_alone():
    def read(number):
        return os.kill(os.getpid(), 11) if number == 2 else os.getpid()

    def guarded(number):
        try:
            return isolated(read, number)
        except PastLimit:
            return None

    def quietly(numbers):
        faulthandler.disable()
        return processes.run_batch(guarded, numbers)

    assert len(set(isolated(quietly, [0, 1, 3]))) == 1
    assert [bool(each) for each in isolated(quietly, [1, 2, 3])] == [True, False, True]


def test_what_is_no_run_gets_one_line(tmp_path):
    assert "not a run's folder" in refusal("list", tmp_path)
    assert "does not exist" in refusal("list", tmp_path / "typo")
    Job(tmp_path).save(10)
    assert "is one checkpoint" in refusal("list", tmp_path / name(10))


@pytest.mark.full("the import contracts cover it")
def test_list_and_prune_import_no_torch(tmp_path):
    Job(tmp_path).save(10, 20)
    code = (
        "import sys; sys.modules['torch'] = None; from megatron_ckpt_fix.cli import main; "
        "sys.exit(main(['list', '.']) or main(['prune', '.', '--keep', '1', '--yes']))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert not (tmp_path / name(10)).exists()
