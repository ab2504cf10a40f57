"""`inspect`: where a checkpoint comes from, and what is left of a damaged one."""

import os

import pytest
from commands import report, run
from histories import SHARD, History
from states import common, flip, seal, tensors

from megatron_ckpt_fix.runtime.paths import COMMON_KEY
from tools.synthetic import write

FIRST = "__0_0.distcp"


@pytest.mark.parametrize("style", ["lm", "bridge"])
@pytest.mark.sample(style=["bridge"])
def test_samples_and_parent(tmp_path, style):
    history = History(tmp_path, 2, 4, style=style)
    found, out = report("inspect", tmp_path), run("inspect", tmp_path)[1]
    assert (found["consumed_samples"], found["parent"]) == (16, str(history.folder(2)))
    assert "consumed samples  16\n" in out and f" {history.folder(2)}\n" in out
    assert report("inspect", history.folder(2))["parent"] is None


def test_the_pickled_names_are_printed_on_request(tmp_path):
    History(tmp_path, 2)
    assert "argparse.Namespace" in report("inspect", tmp_path)["classes"]
    assert "argparse.Namespace" in run("inspect", tmp_path, "--classes")[1]
    assert "argparse.Namespace" not in run("inspect", tmp_path)[1]


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 9)])
@pytest.mark.sample(harm=[os.remove])
def test_a_lost_shard_of_tensors_changes_nothing_else(tmp_path, harm):
    folder = History(tmp_path, 2).folder(2)
    whole = report("inspect", folder)
    harm(folder / SHARD)
    found, listed = report("inspect", folder), report("inspect", folder, "--keys", "w")
    assert SHARD in found["damage"][0] and found | {"damage": []} == whole
    assert listed["tensors"] and listed["damage"] == found["damage"]
    assert f"damaged: {folder / SHARD}" in run("inspect", folder)[1]


def test_the_common_state_in_a_damaged_shard(tmp_path):
    shared = common(consumed_train_samples=400)
    folder = seal(write(tmp_path / "iter_0000100", {COMMON_KEY: shared} | tensors()))
    os.truncate(folder / FIRST, 10_000)
    found = report("inspect", folder)
    assert found["consumed_samples"] == 400 and "truncated" in found["damage"][0]
    flip(folder / FIRST, 100)
    found = report("inspect", folder)
    assert (found["status"], found["iteration"], found["consumed_samples"]) == (0, 100, None)
    assert found["resumes_on"] == "unknown" and COMMON_KEY in found["notes"][0]
    assert "not known" in run("inspect", folder)[1]
