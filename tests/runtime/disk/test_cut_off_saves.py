"""A save that was cut off must not change which checkpoint a run goes back to."""

import os

import pytest

from megatron_ckpt_fix.runtime.disk import ancestry
from megatron_ckpt_fix.runtime.disk.ancestry import Record
from megatron_ckpt_fix.runtime.disk.run_folder import RunFolder
from megatron_ckpt_fix.runtime.disk.unfinished import was_begun
from megatron_ckpt_fix.runtime.paths import FIRST_STAGING, NON_PERSISTENT, STAGING, TRACKER


def save(home, iteration, time, is_tracked=True, **line):
    folder = home / f"iter_{iteration:07}"
    folder.mkdir(parents=True)
    record = Record(line, list(line)[-1], time, folder.name)
    ancestry.write(folder, record)
    ancestry.write_head(home, record)
    if is_tracked:
        (home / TRACKER).write_text(str(iteration))
        os.utime(home / TRACKER, (time + 1, time + 1))


def begin(home, iteration):
    (home / f"iter_{iteration:07}" / f"{STAGING}0").mkdir(parents=True)


def tip(root):
    return RunFolder(root, int).tip().save.iteration


def test_a_staging_folder_is_not_where_the_run_was(tmp_path):
    save(tmp_path, 3, 10.0, a=1)
    save(tmp_path, 6, 20.0, a=2)
    begin(tmp_path, 4)  # By a job with `ckpt_step`.
    (tmp_path / TRACKER).unlink()
    assert tip(tmp_path) == 6


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("cut_off_in", ["", NON_PERSISTENT])
@pytest.mark.parametrize(("left", "taken"), [("", NON_PERSISTENT), (NON_PERSISTENT, "")])
def test_an_abandoned_branch_stays_so(tmp_path, left, taken, cut_off_in, is_committed):
    save(tmp_path, 2, 10.0, a=1)
    save(tmp_path / left, 9, 20.0, a=2)
    save(tmp_path / taken, 4, 30.0, a=1, b=1)
    if is_committed:
        save(tmp_path / cut_off_in, 6, 40.0, is_tracked=False, a=1, b=2)
    else:
        begin(tmp_path / cut_off_in, 6)
    assert tip(tmp_path) == 4


def test_an_editor_may_return_to_an_abandoned_branch(tmp_path):
    save(tmp_path, 9, 20.0, a=2)
    save(tmp_path / NON_PERSISTENT, 4, 30.0, a=1, b=1)
    save(tmp_path, 6, 40.0, a=1, b=2)
    (tmp_path / TRACKER).write_text("9")
    assert tip(tmp_path) == 9


def test_a_first_save_with_its_index_is_not_taken_for_another_format(tmp_path):
    for name in (".metadata", "__0_0.distcp"):
        (tmp_path / name).touch()
    assert not was_begun(tmp_path)
    (tmp_path / f"{FIRST_STAGING}0").mkdir()
    assert was_begun(tmp_path)
