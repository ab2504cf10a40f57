"""Which checkpoint a run goes back to. The folders hold only records and trackers."""

import itertools
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.runtime.disk import ancestry
from megatron_ckpt_fix.runtime.disk.ancestry import Record
from megatron_ckpt_fix.runtime.disk.presence import none_ever_finished, require_present
from megatron_ckpt_fix.runtime.disk.rollback import roll_back
from megatron_ckpt_fix.runtime.disk.run_folder import RunFolder
from megatron_ckpt_fix.runtime.errors import Damaged, is_proven_damage
from megatron_ckpt_fix.runtime.paths import ANCESTRY, HEAD, LATEST_TRAIN_STATE, TRACKER

CLOCK = itertools.count(1)


def opened(root):
    return RunFolder(root, lambda path: int(path.read_text()))


def save(home, iteration, parent=None, branch="a", by_stock=False, parent_path="", **fields):
    folder, now = home / f"iter_{iteration:07}", float(next(CLOCK))
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("metadata.json", "train_state.pt"):
        (folder / name).write_text(str(iteration))
        os.utime(folder / name, (now, now))
    for name in (TRACKER, LATEST_TRAIN_STATE):
        (home / name).write_text(str(iteration))
    if by_stock:
        return Record({}, unknown_to=iteration)
    parent = parent or Record({})
    line = parent.line | {branch: parent.line.get(branch, 0) + 1}
    record = Record(
        line, branch, now, folder.name, parent_path, unknown_to=parent.unknown_to, **fields
    )
    ancestry.write(folder, record)
    ancestry.write_head(home, record)
    return record


def line(root):
    run = opened(root)
    return [save.iteration for save in run.line_of(run.tip().save)]


def lose_trackers(home):
    for tracker in home.glob("latest_*"):
        tracker.unlink()


@pytest.fixture
def branched(tmp_path):
    """1 - 2 - 4 - 8, and after a rollback to 2: non-persistent 3 - 6."""
    second = save(tmp_path, 2, save(tmp_path, 1))
    save(tmp_path, 8, save(tmp_path, 4, second))
    save(tmp_path, 6, save(tmp_path / "non_persistent", 3, second, "b"), "b")
    return tmp_path


def test_the_line_leaves_out_an_abandoned_attempt(branched):
    assert line(branched) == [6, 3, 2, 1]
    shutil.rmtree(branched / "iter_0000002")
    assert line(branched) == [6, 3, 1]


@pytest.mark.parametrize("lost", [[], [TRACKER, LATEST_TRAIN_STATE]])
def test_the_head_stands_in_for_a_record_that_is_gone(branched, lost):
    shutil.rmtree(branched / "iter_0000006")
    for name in lost:
        (branched / name).unlink()
    run = opened(branched)
    assert run.tip().save.iteration == 6 and line(branched) == [3, 2, 1]
    assert run.is_known(run.line_of(run.tip().save)[0], run.tip().save)


def test_a_save_that_was_only_begun_is_not_the_last_one(branched):
    (branched / "iter_0000009/.ckpt-fix.staging-0").mkdir(parents=True)
    lose_trackers(branched)
    lose_trackers(branched / "non_persistent")
    assert line(branched) == [6, 3, 2, 1]


def test_a_tracker_set_by_hand_is_followed(branched):
    (branched / LATEST_TRAIN_STATE).write_text("8")
    assert line(branched) == [8, 4, 2, 1] and not opened(branched).tip().problem


@pytest.mark.parametrize("ahead", ["", "non_persistent"])
def test_the_attempt_that_saved_last_wins_over_a_higher_number(tmp_path, ahead):
    first = save(tmp_path, 2)
    save(tmp_path / ahead, 9, first)
    save(tmp_path / ("" if ahead else "non_persistent"), 5, first, "b")
    assert line(tmp_path) == [5, 2]
    assert "iter_0000009 is on a branch that the run has left" in opened(tmp_path).tip().problem


def test_stocks_saves_count_up_to_the_tracker_and_are_called_unknown(tmp_path):
    third = [save(tmp_path, iteration, by_stock=True) for iteration in (1, 3, 5, 9)][1]
    save(tmp_path, 7, save(tmp_path, 6, third))
    run = opened(tmp_path)
    assert line(tmp_path) == [7, 6, 3, 1]
    known = [run.is_known(each, run.tip().save) for each in run.line_of(run.tip().save)]
    assert known == [True, True, False, False]
    lose_trackers(tmp_path)
    assert line(tmp_path) == [7, 6, 3, 1]


def test_stock_may_go_on_from_our_saves(branched):
    save(branched, 10, by_stock=True)
    lose_trackers(branched / "non_persistent")
    lose_trackers(branched)
    run = opened(branched)
    assert line(branched) == [10, 6, 3, 2, 1]
    assert not any(run.is_known(each, run.tip().save) for each in run.saves)


def test_without_tracker_or_records_it_does_not_guess(tmp_path):
    for iteration in (3, 6, 9):
        save(tmp_path, iteration, by_stock=True)
    lose_trackers(tmp_path)
    assert line(tmp_path) == [9, 6, 3]
    save(tmp_path, 6, by_stock=True)
    lose_trackers(tmp_path)
    with pytest.raises(CheckpointFixError, match="iter_0000006 was written last"):
        line(tmp_path)


@pytest.mark.parametrize("lost", [False, True])
def test_a_rollback_may_be_killed_at_any_rename(branched, tmp_path_factory, monkeypatch, lost):
    bad = {"iter_0000006", "iter_0000003"}
    if lost:
        lose_trackers(branched)

    def recover(root):
        run = opened(root)
        saves = run.line_of(run.tip().save)
        target = next(save for save in saves if save.folder.name not in bad)
        roll_back(run, target, [save.folder for save in saves if save.folder.name in bad])
        return target.iteration

    for survived in itertools.count():
        root = shutil.copytree(branched, tmp_path_factory.mktemp("killed") / "run")
        left = list(range(survived))
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, dying_after(left, getattr(os, name)))
            try:
                recover(root)
                break
            except IndexError:
                pass
        assert recover(root) == 2 and line(root) == [2, 1] and not opened(root).tip().problem
        assert len(list(root.rglob("set_aside.*.iter_*/metadata.json"))) == 2
        assert not list((root / "non_persistent").glob("latest_*"))
    assert survived >= 6


def dying_after(left, function):
    return lambda *paths: (left.pop(), function(*paths))


def test_only_a_first_save_that_was_cut_off_is_no_run(tmp_path):
    (tmp_path / "iter_0000002/.ckpt-fix.staging-0").mkdir(parents=True)
    assert none_ever_finished(opened(tmp_path).saves)
    first = save(tmp_path, 2, files=("run_config.yaml",))
    (tmp_path / HEAD).unlink()  # It is written only beside a tracker.
    assert none_ever_finished(opened(tmp_path).saves)
    save(tmp_path, 4, first, files=("run_config.yaml",))
    (tmp_path / HEAD).unlink()
    assert not none_ever_finished(opened(tmp_path).saves)


def test_a_purged_run_is_no_first_launch(tmp_path):
    save(tmp_path, 2)
    shutil.rmtree(tmp_path / "iter_0000002")
    (tmp_path / "iter_0000002").mkdir()
    assert not none_ever_finished(opened(tmp_path).saves)
    (tmp_path / HEAD).unlink()
    (tmp_path / "iter_0000004").mkdir()
    assert not none_ever_finished(opened(tmp_path).saves)


@pytest.mark.parametrize("name", [TRACKER, LATEST_TRAIN_STATE])
def test_a_non_persistent_save_needs_both_trackers(tmp_path, name):
    save(tmp_path / "non_persistent", 2)
    (tracker := tmp_path / "non_persistent" / name).unlink()
    assert opened(tmp_path).tip().problem == f"{tracker} is missing"
    tracker.symlink_to("unmounted")
    with pytest.raises(CheckpointFixError, match="is a link to unmounted"):
        opened(tmp_path)


def test_a_parent_counts_although_its_record_is_damaged(tmp_path):
    save(tmp_path, 6, save(tmp_path, 4), parent_path="../iter_0000004")
    save(tmp_path / "elsewhere", 5)
    (tmp_path / "elsewhere/iter_0000005").rename(tmp_path / "iter_0000005")
    for iteration in (4, 5):
        (tmp_path / f"iter_{iteration:07}" / ANCESTRY).write_text("garbled")
    assert line(tmp_path) == [6, 4]


def test_a_link_that_leads_nowhere_proves_nothing(branched):
    shutil.rmtree(branched / "iter_0000006")
    with pytest.raises(Damaged):
        require_present(opened(branched).tip().save)
    (branched / "iter_0000006").symlink_to("unmounted/iter_0000006")
    with pytest.raises(CheckpointFixError) as caught:
        require_present(opened(branched).tip().save)
    assert not is_proven_damage(caught.value)


SAMPLE = TESTS / "samples/ancestry-v1"


def test_version_1_opens():
    run = opened(SAMPLE)
    assert run.tip().save.iteration == 5 and line(SAMPLE) == [2]  # 5 is gone, and 4 abandoned.
    record = ancestry.read(SAMPLE / "iter_0000004")
    assert (record.parent, record.has_optimizer) == ("../iter_0000002", True)
    assert record.parent_id == ancestry.read(SAMPLE / "iter_0000002").id


@given(st.data())
def test_a_garbled_record_counts_as_none(tmp_path_factory, data):
    content = bytearray((SAMPLE / HEAD).read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    folder = tmp_path_factory.getbasetemp()
    (folder / ANCESTRY).write_bytes(content)
    found = ancestry.read(folder)
    assert found is None or (found == ancestry.read_head(SAMPLE) and json.loads(content))


@pytest.mark.parametrize("lost", [TRACKER, LATEST_TRAIN_STATE])
def test_no_tracker_stands_in_for_the_other_among_non_persistent_saves(tmp_path, lost):
    save(tmp_path / "non_persistent", 4, save(tmp_path, 3))
    (tmp_path / lost).unlink()
    assert not opened(tmp_path).tip().problem
    (tmp_path / "non_persistent" / lost).unlink()
    assert opened(tmp_path).tip().problem == f"{tmp_path / 'non_persistent' / lost} is missing"
