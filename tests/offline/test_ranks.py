"""`check` and `diff` under `torchrun`."""

import json
import socket

import pytest
import torch
from commands import report
from states import MASTER, save, tensors
from support import python

from megatron_ckpt_fix.selftest.runner import ENVIRONMENT

# The command, with a note of which moments each rank reads.
WATCHED = """
import os, pathlib, sys
from megatron_ckpt_fix import cli
from megatron_ckpt_fix.offline.reader.checkpoint import Checkpoint

def noted(self, chunk, open_chunk=Checkpoint.open_chunk):
    if "exp_avg" in chunk.key:
        with pathlib.Path(__file__).with_name("rank" + os.environ["RANK"]).open("a") as file:
            print(chunk.key, chunk.offsets, file=file)
    return open_chunk(self, chunk)

Checkpoint.open_chunk = noted
sys.exit(cli.main([word.replace("RANK", os.environ["RANK"]) for word in sys.argv[1:]]))
"""


def on_two_ranks(folder, *words):
    (folder / "watched.py").write_text(WATCHED)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    script = folder / "watched.py"
    return python(
        "-m", "torch.distributed.run", *launch, script, *words, timeout=120, **ENVIRONMENT
    )


@pytest.mark.parametrize("command", ["check", "diff"])
@pytest.mark.job
@pytest.mark.sample(command=["check"])
def test_they_split_the_work_and_give_the_one_report(tmp_path, command):
    state = tensors()
    state["w"][0, 0], state[MASTER][-1, -1] = torch.nan, torch.nan  # One in each file.
    folders = [save(tmp_path / "c", state), save(tmp_path / "healthy")][: 1 + (command == "diff")]
    done = on_two_ranks(tmp_path, command, *folders, "--json")
    assert json.loads(done.stdout) | {"status": done.returncode} == report(command, *folders)
    first, second = (set((tmp_path / f"rank{n}").read_text().splitlines()) for n in (0, 1))
    assert len(first) == len(second) == 2 and not first & second


@pytest.mark.parametrize("harm", ["does not exist", "is missing"])
@pytest.mark.job
@pytest.mark.sample(harm=["is missing"])
def test_what_only_the_second_rank_cannot_see_is_reported_once(tmp_path, harm):
    save(tmp_path / "c0")
    if harm == "is missing":
        (save(tmp_path / "c1") / ".metadata").unlink()
    done = on_two_ranks(tmp_path, "check", tmp_path / "cRANK")
    assert done.returncode == 1 and (done.stdout + done.stderr).count(harm) == 1
