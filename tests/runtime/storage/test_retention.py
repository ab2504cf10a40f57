"""What the loops' cleanup may remove from a folder with iterations 1 to 4, if it is to keep one."""

import pytest
import torch

from megatron_ckpt_fix.runtime.paths import TRACKER
from megatron_ckpt_fix.runtime.storage import retention


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_begun", [])
    for step in range(1, 5):
        (tmp_path / f"iter_{step:07d}").mkdir()
    (tmp_path / TRACKER).write_text("4")
    return tmp_path


def removed(run, *saves):
    for step in saves:
        retention.note_save(step)
    found = sorted(retention.numbered(run.rglob("iter_*")), key=lambda folder: folder.name)
    return [int(folder.name[5:]) for folder in retention.removable(found[:-1], found, run, 1)]


def test_an_ordinary_run_loses_what_it_does_on_stock(run):
    (run / "iter_0000002.bak").mkdir()
    assert removed(run, 1, 2, 3, 4) == [1, 2, 3]


def test_saves_in_flight_stay_with_the_tracked_one(run):
    (run / TRACKER).write_text("2")
    assert removed(run, 1, 2, 3, 4) == [1]


def test_both_trackers_count(run):
    torch.save({"step": torch.tensor(2)}, run / "latest_train_state.pt")
    assert removed(run, 4) == [1, 3]


def test_the_target_of_a_tracked_link_stays(run):
    (run / "iter_0000004").rmdir()
    (run / "iter_0000004").symlink_to("iter_0000001")
    assert removed(run) == [2, 3]


def test_a_nested_folder_with_a_tracker_is_left_alone(run):
    (run / "non_persistent/iter_0000000").mkdir(parents=True)
    (run / "non_persistent" / TRACKER).write_text("0")
    assert removed(run, 4) == [1, 2, 3]


@pytest.mark.parametrize("tracker", [TRACKER, "latest_train_state.pt"])
def test_nothing_goes_if_a_tracker_is_unreadable(run, tracker, caplog):
    (run / tracker).write_text("?")
    assert removed(run, 4) == []
    assert "no old checkpoint is removed" in caplog.text
