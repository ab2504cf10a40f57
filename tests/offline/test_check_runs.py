"""`check` on several paths, on a whole run, and the ancestor that it names."""

import shlex
import shutil

import pytest
import torch
from commands import refusal, report, run
from histories import History, snapshot
from states import save, tensors

from megatron_ckpt_fix.runtime.paths import TRACKER

rare = pytest.mark.full("a rarer case")


def failing(found):
    return [part["path"] for part in found["checkpoints"] if part["findings"]]


def follow(found):
    """Runs the command that it gives."""
    done = report(*shlex.split(found["ancestor"]["command"])[1:])
    assert (done["status"], done["checkpoint"]) == (0, found["ancestor"]["path"])
    return done["iteration"]


def diverged():
    state = tensors(shape=(8, 8))
    state["w"][0, 0] = torch.nan
    return state


def test_several_paths(tmp_path):
    good, bad = save(tmp_path / "good"), save(tmp_path / "bad", diverged())
    found = report("check", good, bad)
    assert (found["status"], failing(found)) == (1, [str(bad)])
    assert found["checkpoints"][0] | {"status": 0} == report("check", good)
    status, out, err = run("check", tmp_path / "typo", good)
    assert status == 2 and "no findings" in out and "typo does not exist" in err


@pytest.mark.parametrize("style", ["lm", "bridge", "verl", "legacy"])
@pytest.mark.sample(style=["lm"])
def test_all(tmp_path, style):
    history = History(tmp_path, 2, 4, 6, style=style)
    found = report("check", tmp_path, "--all")
    assert (found["status"], len(found["checkpoints"])) == (0, 3) and "ancestor" not in found
    history.spoil(4)
    found = report("check", tmp_path, "--all")
    assert failing(found) == [str(history.checkpoint(4))] and found["ancestor"] is None
    assert "needs no rollback" in found["notes"][-1]
    history.spoil(6)
    before = snapshot(tmp_path)
    found = report("check", tmp_path, "--all")
    assert snapshot(tmp_path) == before
    assert (found["status"], len(failing(found)), follow(found)) == (1, 2, 2)


@pytest.mark.parametrize("words", ["is missing", "is garbled"])
@rare
def test_all_with_a_bad_tracker(tmp_path, words):
    history = History(tmp_path, 2, 4)
    history.save(3, "non_persistent")
    history.save(6)
    (tmp_path / TRACKER).write_text("x")
    if words == "is missing":
        (tmp_path / TRACKER).unlink()
    found = report("check", tmp_path, "--all", "--quick")
    assert failing(found) == [str(tmp_path)] and words in found["findings"][0]["problem"]
    assert "4 checkpoints, none with" in run("check", tmp_path, "--all", "--quick")[1]
    assert follow(found) == 6


@rare
def test_all_goes_on_past_what_it_cannot_read(tmp_path):
    history = History(tmp_path, 2, 4, 6)
    (history.folder(2) / "ckpt_fix.json").write_text('{"version": 2}')
    shutil.rmtree(history.folder(6))
    status, out, err = run("check", tmp_path, "--all")
    assert status == 2 and "newer" in err and "iter_0000006 is gone" in out
    assert f"to use is {history.folder(4)}" in out
    assert "is one checkpoint" in refusal("check", history.folder(4), "--all")


@pytest.mark.parametrize("given", ["root", "folder", "checkpoint"])
@pytest.mark.parametrize("style", ["bridge", "verl"])
@pytest.mark.sample(given=["root"], style=["bridge"])
def test_the_ancestor_is_not_on_an_abandoned_branch(tmp_path, style, given):
    history = History(tmp_path / "my run", 2, 4, 8, style=style)
    history.resume(2)
    history.save(6)
    history.spoil(6)
    path = history.root if given == "root" else getattr(history, given)(6)
    found = report("check", path)
    assert found["ancestor"]["ancestry_known"]
    assert run("check", path)[1].endswith(f"  {found['ancestor']['command']}\n")
    assert follow(found) == 2


@rare
def test_an_abandoned_checkpoint_gets_an_ancestor_that_the_run_shares(tmp_path):
    history = History(tmp_path, 2, 4, 8)
    history.resume(2)
    history.save(6)
    history.spoil(8)
    found = report("check", history.folder(8))
    assert found["ancestor"]["iteration"] == 2 and "iter_0000006" in found["notes"][-1]


@pytest.mark.parametrize(("tracker", "iteration"), [("", 4), ("6", 4)])
@rare
def test_the_ancestor_for_a_tracker_that_leads_nowhere(tmp_path, tracker, iteration):
    History(tmp_path, 2, 4, records=False)
    (tmp_path / TRACKER).write_text(tracker)
    found = report("check", tmp_path)
    assert "ancestry is unknown" in found["notes"][-1] and follow(found) == iteration


@rare
def test_the_ancestor_of_a_diverged_run(tmp_path):
    history = History(tmp_path, 2)
    for iteration in (4, 6, 8, 10):
        history.save(iteration, state=diverged())
    found = report("check", tmp_path)
    assert found["ancestor"] is None and "--all" in found["notes"][-1]
    assert report("check", history.folder(6))["ancestor"]["iteration"] == 2
    assert follow(report("check", tmp_path, "--all")) == 2


@rare
def test_all_names_a_format_that_it_cannot_check(tmp_path):
    folder = History(tmp_path, 2, records=False).folder(2)
    for name in ("metadata.json", "common.pt"):
        (folder / name).unlink()
    status, out, _ = run("check", tmp_path, "--all")
    assert status == 0 and "was not verified" in out and "no findings" not in out


@rare
def test_no_ancestor_is_left(tmp_path):
    History(tmp_path, 2).spoil(2)
    found = report("check", tmp_path)
    assert found["ancestor"] is None and "No ancestor" in found["notes"][-1]


def test_without_a_tracker_the_highest_number_is_not_suggested(tmp_path):
    History(tmp_path, 2, 4)
    (tmp_path / TRACKER).unlink()
    line = refusal("check", tmp_path)
    assert "`rollback` writes the tracker" in line and "iter_0000004" not in line
