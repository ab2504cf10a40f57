import os
import shutil
import tempfile
from pathlib import Path

import pytest
import states
import torch
from commands import refusal, report, run
from saving_job import Job, age, name, spoil
from unprivileged import as_a_user

from megatron_ckpt_fix.offline.runs import pruning, removal
from megatron_ckpt_fix.offline.workers import isolated
from megatron_ckpt_fix.runtime.disk.saves import saves_beside
from megatron_ckpt_fix.runtime.paths import ANCESTRY, CONFIG, LATEST_TRAIN_STATE, STAGING, TRACKER

SAMPLES = Path(__file__).parents[1] / "samples"
NP = "non_persistent"
MOMENTS = {"verified": (pruning, "_verify"), "renamed": (removal, "sync")}
rare = pytest.mark.full("it is a rarer case of a rule that the sample covers")


def there(home):
    return sorted(int(path.name[5:]) for path in home.glob("iter_" + "[0-9]" * 7))


def pruned(root, keep=1, *flags):
    """The iterations that are left."""
    found = report("prune", root, "--keep", keep, "--yes", *flags)
    assert found["status"] == 0, found
    assert all(os.path.lexists(each["path"]) for each in found["keep"])
    assert not any(os.path.lexists(each["path"]) for each in found["remove"])
    assert not list(root.rglob(".ckpt-fix.pruned-*"))
    return there(root)


def problem(root):
    before = sorted(root.rglob("*"))
    status, out, _ = run("prune", root, "--keep", 1, "--yes")
    assert status == 1 and "Nothing was removed" in out
    assert sorted(root.rglob("*")) == before
    return out


def after(monkeypatch, module, function, action):
    """Does something once, as another process might just then."""
    original, actions = getattr(module, function), [action]

    def wrapper(*arguments):
        result = original(*arguments)
        while actions:
            actions.pop()()
        return result

    monkeypatch.setattr(module, function, wrapper)


@pytest.mark.sample(stock=[False])
@pytest.mark.parametrize("stock", [False, True])
def test_it_keeps_the_newest_and_the_multiples(tmp_path, stock):
    Job(tmp_path, stock=stock).save(10, 20, 30, 40, 50, 60, 70)
    plan = report("prune", tmp_path, "--keep", 2, "--every", 20)
    assert [each["iteration"] for each in plan["remove"]] == [10, 30, 50]
    assert plan["dry_run"] and plan["verified"] == [str(tmp_path / name(70))]
    assert any("ancestry is unknown" in note for note in plan["notes"]) == stock
    assert "Add --yes to remove 5 folders" in run("prune", tmp_path, "--keep", 2)[1]
    assert len(there(tmp_path)) == 7
    assert pruned(tmp_path, 2, "--every", 20) == [20, 40, 60, 70]


@pytest.mark.parametrize("flags", [("--keep", 0), ("--keep", -1), ("--keep", 1, "--every", 0)])
def test_numbers_below_one_are_errors(tmp_path, flags):
    assert "must be at least 1" in refusal("prune", tmp_path, *flags, "--yes")


def test_abandoned_and_damaged_ones_do_not_use_up_the_count(tmp_path):
    Job(tmp_path).save(5, 10, 20, 40, 90)
    Job(tmp_path, resume=20).save(30, 50)
    spoil(tmp_path / name(30))
    spoil(tmp_path / name(5))
    assert pruned(tmp_path, 2) == [20, 30, 50, 90]
    assert pruned(tmp_path, 1) == [50, 90]


@rare
def test_a_lost_record_does_not_cost_one_of_the_newest(tmp_path):
    Job(tmp_path).save(10, 20, 30, 40)
    for iteration in (10, 30):
        (tmp_path / name(iteration) / ANCESTRY).unlink()
        age(tmp_path / name(iteration), 1000)
    assert pruned(tmp_path, 2) == [20, 30, 40]


@rare
def test_an_unrelated_line_goes_only_once_it_is_older(tmp_path):
    Job(tmp_path).save(10, 20)
    Job(tmp_path).save(30)
    assert pruned(tmp_path, 2) == [10, 20, 30]
    assert pruned(tmp_path, 1) == [30]


def test_lesser_checkpoints_push_out_no_better_one(tmp_path):
    Job(tmp_path).save(10, 20).save(30, 40, optimizer=False).save(45, 50, home=NP)
    verified = report("prune", tmp_path, "--keep", 1)["verified"]
    assert [Path(each).name for each in verified] == [name(50), name(40), name(20)]
    assert (pruned(tmp_path), there(tmp_path / NP)) == ([20, 40], [50])


def test_what_any_tracker_names_stays(tmp_path):
    Job(tmp_path).save(5, home=NP).save(10, 20, 30, 40)
    (tmp_path / TRACKER).write_text("20")
    torch.save({"step": torch.tensor(40)}, tmp_path / LATEST_TRAIN_STATE)
    assert (pruned(tmp_path), there(tmp_path / NP)) == ([20, 30, 40], [5])


def test_damage_that_only_a_full_read_finds_stops_it(tmp_path):
    Job(tmp_path).save(10, 20)
    shard = tmp_path / name(20) / "__0_0.distcp"
    states.flip(shard, shard.read_bytes().index(b"\0\0\x80\x3f" * 8))
    assert report("list", tmp_path)["status"] == 0
    assert str(shard) in problem(tmp_path)


def test_a_run_that_has_diverged_keeps_its_past(tmp_path):
    Job(tmp_path).save(10).save(20, value=float("nan"))
    assert "NaN" in problem(tmp_path)


@pytest.mark.parametrize(("text", "word"), [(None, "missing"), ("x", "garbled"), ("99", "gone")])
def test_a_bad_tracker_stops_it(tmp_path, text, word):
    Job(tmp_path).save(10, 20).save(25, home=NP)
    (tmp_path / TRACKER).unlink() if text is None else (tmp_path / TRACKER).write_text(text)
    assert word in problem(tmp_path)


def test_a_tracked_one_in_another_format_stops_it(tmp_path):
    Job(tmp_path, stock=True).save(10, 20)
    (tmp_path / name(20) / CONFIG).write_text('{"sharded_backend": "zarr"}')
    assert "cannot be verified" in refusal("prune", tmp_path, "--keep", 1, "--yes")
    assert there(tmp_path) == [10, 20]


@rare
def test_the_legacy_format_is_verified_and_pruned(tmp_path):
    for iteration in (10, 20):
        (rank := tmp_path / name(iteration) / "mp_rank_00").mkdir(parents=True)
        torch.save({"model": {"w": torch.ones(64)}}, file := rank / "model_optim_rng.pt")
        age(rank.parent)
    (tmp_path / TRACKER).write_text("20")
    states.flip(file, at := file.read_bytes().index(b"\0\0\x80\x3f" * 8))
    assert str(file) in problem(tmp_path)
    states.flip(file, at)
    assert pruned(tmp_path) == [20]


@rare
def test_step_folders_are_pruned(tmp_path):
    for step in (1, 2):
        states.save(tmp_path / f"global_step_{step}" / "actor" / "dist_ckpt")
        age(tmp_path / f"global_step_{step}")
    (tmp_path / TRACKER).write_text("2")
    pruned(tmp_path)
    assert [path.name for path in tmp_path.glob("global*")] == ["global_step_2"]


def test_saves_that_may_be_running_stay(tmp_path):
    Job(tmp_path).save(10, 20)
    for old in (f"{name(20)}/{STAGING}1", name(21), name(90)):
        (tmp_path / old).mkdir()
    shutil.copytree(SAMPLES / "interrupted-v1", tmp_path / name(22))
    for iteration in (20, 21, 22, 90):
        age(tmp_path / name(iteration))
    Job(tmp_path, resume=20).save(50).save(60, track=False)
    Job(tmp_path, resume=10).save(15, track=False)  # As with --ckpt-step.
    (tmp_path / name(16)).mkdir()
    assert pruned(tmp_path) == [15, 16, 20, 22, 50, 60, 90]


def test_stock_may_be_saving_below_the_tracker(tmp_path):
    Job(tmp_path, stock=True).save(10, 20, 30, 40, 90).save(50)
    os.truncate(tmp_path / name(20) / "__0_0.distcp", 10)
    (tmp_path / name(30) / CONFIG).touch()
    assert pruned(tmp_path) == [20, 30, 50, 90]


def test_what_it_does_not_recognise_stays(tmp_path):
    Job(tmp_path).save(10, 20)
    copies = ["release", "iter_7", f"{name(3)}.bak", f"set_aside.1.{name(4)}", ".ckpt-fix.pruned-"]
    for copy in copies:
        shutil.copytree(tmp_path / name(10), tmp_path / copy)
    for iteration, file in {1: "notes.txt", 2: "model.safetensors", 3: CONFIG}.items():
        (tmp_path / name(iteration)).mkdir()
        (tmp_path / name(iteration) / file).write_text("{}")
        age(tmp_path / name(iteration), 1000)
    (tmp_path / name(5)).write_text("a file")
    before = set(os.listdir(tmp_path))
    assert report("prune", tmp_path, "--keep", 1, "--yes")["status"] == 0
    assert before - set(os.listdir(tmp_path)) == {name(10)}


def test_what_a_user_may_not_read_or_change_is_listed_and_stays():
    def as_that_user(root):
        with as_a_user():
            Job(root).save(10, 20, 30, 40, 50, 60)
            (root / name(5)).symlink_to(f"{name(10)}/inside")
            modes = {name(10): 0, f"{name(20)}/{CONFIG}": 0, name(30): 0o555}
            for path, mode in modes.items():
                (root / path).chmod(mode)
            health = [row["health"] for row in report("list", root)["iterations"]]
            found = report("prune", root, "--keep", 2, "--yes")
            return health, [each["iteration"] for each in found["remove"]], found["notes"]

    with tempfile.TemporaryDirectory() as scratch:  # pytest's own is closed to other users.
        Job(root := Path(scratch)).save(1)
        run("list", root), run("prune", root, "--keep", 1)  # That user may not import them.
        shutil.rmtree(root / name(1))
        for file in root.iterdir():
            file.unlink()
        root.chmod(0o777)
        health, removed, notes = isolated(as_that_user, root)
    assert health == ["unreadable"] * 3 + ["whole"] * 4
    assert removed == [40] and "could not be searched for links" in notes[0]


def test_what_a_link_points_to_stays(tmp_path):
    root, archive = tmp_path / "run", tmp_path / "archive"
    Job(root).save(10, 20, 30, 40, 50, 60, 70)
    (root / name(10)).rename(archive)
    (root / name(10)).symlink_to(archive)
    (root / "best").symlink_to(name(20))
    (root / name(70) / "tokenizer").symlink_to(f"../{name(30)}/tokenizer")
    (root / name(30) / "tokenizer").symlink_to(archive)  # The link above needs this one.
    (archive / "base").symlink_to(root / name(40) / CONFIG)
    (root / name(50) / "outside").symlink_to(archive)
    (root / name(60) / "own").symlink_to(CONFIG)
    (root / "loop").symlink_to("loop")
    (root / "here").symlink_to(".")
    before = sorted(os.listdir(archive))
    assert pruned(root) == [10, 20, 30, 40, 70]
    assert sorted(os.listdir(archive)) == before


@rare
def test_a_linked_folder_of_non_persistent_checkpoints_stays(tmp_path):
    root = tmp_path / "run"
    Job(root).save(1, 2, home="../scratch").save(10)
    (root / NP).symlink_to(tmp_path / "scratch")
    assert (pruned(root), there(root / NP)) == ([10], [1, 2])


def test_a_removal_that_is_cut_off_leaves_no_checkpoint(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(5, "Input/output error")

    Job(tmp_path).save(10, 20)
    with monkeypatch.context() as patch:
        patch.setattr(removal.shutil, "rmtree", fail)
        status, out, err = run("prune", tmp_path, "--keep", 1, "--yes")
    assert status == 2 and "Input/output error" in err and "Removed" not in out
    assert [save.iteration for save in saves_beside(tmp_path / name(20))] == [20]
    assert [each["kind"] for each in report("list", tmp_path)["leftovers"]] == ["half-removed"]
    assert pruned(tmp_path) == [20]


@pytest.mark.sample(moment=["renamed"])
@pytest.mark.parametrize("moment", MOMENTS)
class TestMeanwhile:
    def test_a_job_saves(self, tmp_path, monkeypatch, moment):
        job = Job(tmp_path).save(10, 20)
        after(monkeypatch, *MOMENTS[moment], lambda: job.save(30))
        assert pruned(tmp_path) == [20, 30]

    def test_a_tracker_is_set_back(self, tmp_path, monkeypatch, moment):
        Job(tmp_path).save(10, 20, 30)
        after(monkeypatch, *MOMENTS[moment], lambda: (tmp_path / TRACKER).write_text("20"))
        assert "changed meanwhile" in refusal("prune", tmp_path, "--keep", 1, "--yes")
        assert there(tmp_path) == [10, 20, 30]

    def test_the_verified_one_changes(self, tmp_path, monkeypatch, moment):
        Job(tmp_path).save(10, 20)
        after(monkeypatch, *MOMENTS[moment], lambda: spoil(tmp_path / name(20)))
        assert "changed meanwhile" in refusal("prune", tmp_path, "--keep", 1, "--yes")
        assert there(tmp_path) == [10, 20]

    def test_a_link_is_made_and_a_save_begins(self, tmp_path, monkeypatch, moment):
        def meddle():
            (tmp_path / "best").symlink_to(name(10))
            (next(tmp_path.glob(f"*{name(20)}")) / f"{STAGING}1").mkdir()

        Job(tmp_path).save(10, 20, 30, 40)
        after(monkeypatch, *MOMENTS[moment], meddle)
        assert pruned(tmp_path) == [10, 20, 40]


@rare
def test_another_runs_folder_is_not_taken_for_the_non_persistent_one(tmp_path):
    for folder, iterations in (("a", (2, 4)), ("b", (6, 8))):
        job = Job(tmp_path / folder)
        for iteration in iterations:
            job.save(iteration)
    flags = "--non-persistent", tmp_path / "b", "--keep", 1, "--yes"
    assert "of another run" in refusal("prune", tmp_path / "a", *flags)
    assert (there(tmp_path / "a"), there(tmp_path / "b")) == ([2, 4], [6, 8])
