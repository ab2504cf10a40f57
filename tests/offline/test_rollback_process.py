"""`rollback` as a process: without rights or torch, beside a job, killed, and on two ranks."""

import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from commands import refusal, report, run
from histories import SHARD, History, snapshot
from interruption import interrupt
from states import tensors
from support import python
from test_ranks import on_two_ranks
from unprivileged import as_a_user

from megatron_ckpt_fix.offline.runs import rollback
from megatron_ckpt_fix.runtime.paths import NON_PERSISTENT, TRACKER


def in_a_child(function):
    if (child := os.fork()) == 0:
        status = 99
        try:
            status = function()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize(
    ("closed", "mode", "is_damaged", "status"),
    [
        (".", 0o555, False, 0),
        (".", 0o555, True, 2),
        (f"iter_0000004/{SHARD}", 0, False, 2),
        ("iter_0000004", 0, False, 2),
        (TRACKER, 0, False, 2),
    ],
)
@pytest.mark.sample(is_damaged=[True])
def test_permissions(closed, mode, is_damaged, status):
    def as_user():
        with as_a_user():
            return run("rollback", root)[0]

    with tempfile.TemporaryDirectory() as name:  # pytest's own are closed to other users.
        history = History(root := Path(name), 2, 4)
        assert run("rollback", root)[0] == 0  # The user may be unable to import what it needs.
        if is_damaged:
            history.spoil(4)
        for path in (root, *root.rglob("*")):
            path.chmod(0o777)
        before = {path: content for path, (*_, content) in snapshot(root).items()}
        (root / closed).chmod(mode)
        found = in_a_child(as_user)
        (root / closed).chmod(0o777)
        assert found == status
        assert {path: content for path, (*_, content) in snapshot(root).items()} == before


@pytest.mark.parametrize("style", ["bridge", "verl"])
@pytest.mark.sample(style=["bridge"])
def test_an_interrupted_save_is_finished(tmp_path, style):
    history = History(tmp_path, 2, 4, style=style)
    interrupt(history.checkpoint(4))
    found = report("rollback", tmp_path)
    assert (found["iteration"], found["finished"]) == (4, [str(history.folder(4))])
    assert run("check", tmp_path)[0] == 0


def test_it_refuses_if_a_job_saves_meanwhile(tmp_path, monkeypatch):
    history, health_of = History(tmp_path, 2, 4), rollback.health_of
    history.spoil(4)

    def with_a_save(save, team):
        if save.iteration == 2:
            history.save(6, state=tensors())
        return health_of(save, team)

    monkeypatch.setattr(rollback, "health_of", with_a_save)
    assert "changed while it was verified" in refusal("rollback", tmp_path)
    assert history.tracked() == {6} and history.folder(4).exists()


def killed_at(count, *words):
    def strike(event, arguments):
        nonlocal count
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if os.getpid() == own[0] and (writes or event in ("os.rename", "os.remove", "os.rmdir")):
            count -= 1
            if count == 0:
                os.kill(own[0], signal.SIGKILL)

    def command():
        own.append(os.getpid())
        sys.addaudithook(strike)
        return run(*words)[0]

    own = []
    return in_a_child(command)


@pytest.mark.parametrize("case", ["damaged", "stock", "untracked", "interrupted", "to"])
@pytest.mark.full("each operation takes two rollbacks")
def test_a_kill_at_each_file_operation(tmp_path, case):
    history = History(tmp_path / "start", 2, style="bridge", records=case != "stock")
    if case != "stock":
        history.save(3)  # Abandoned.
        history.resume(2)
    history.save(4)
    history.save(5, NON_PERSISTENT)
    flags = ["--to", 2] if case == "to" else []
    if case != "to":
        history.spoil(4)
        history.spoil(5, NON_PERSISTENT)
    if case == "interrupted":
        interrupt(history.folder(5, NON_PERSISTENT))
    for path in list(history.root.rglob("latest_*")) if case == "untracked" else ():
        path.unlink()
    start = history.root
    for count in itertools.count(1):
        root = history.root = shutil.copytree(start, tmp_path / str(count))
        status = killed_at(count, "rollback", root, *flags)
        found = report("rollback", root, *flags)
        assert (found["status"], found["iteration"]) == (0, 2), count
        assert (history.tracked(), history.tracked(NON_PERSISTENT)) == ({2}, set()), count
        assert len(list(root.rglob(SHARD))) == len(list(start.rglob(SHARD)))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and count > 10


@pytest.mark.job
@pytest.mark.full("`check` shows in the sample that ranks share the work")
def test_under_torchrun(tmp_path):
    history = History(tmp_path / "run", 2, 4, style="bridge")
    history.spoil(4)
    interrupt(history.folder(4))
    done = on_two_ranks(tmp_path, "rollback", history.root, "--json")
    assert (done.returncode, json.loads(done.stdout)["iteration"], history.tracked()) == (0, 2, {2})
    assert all((tmp_path / f"rank{rank}").exists() for rank in (0, 1))


@pytest.mark.full("a rarer case")
def test_torch_is_not_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    history = History(tmp_path / "run", 2, 4, style="bridge")
    history.spoil(4)
    for words, status in ((["check", "--all"], 1), (["rollback"], 0)):
        done = python("-m", "megatron_ckpt_fix", *words, history.root, path=[tmp_path])
        assert (done.returncode, done.stderr) == (status, "")
