"""A save leaves the job, the folder's permissions and the disk as it found them."""

import json
import os
import shutil
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from plain_jobs import LAYOUTS, new_job, on_ranks, save, snapshot
from torch.distributed.checkpoint import state_dict as torchs
from unprivileged import as_a_user

from megatron_ckpt_fix import CheckpointFixError, pytorch
from megatron_ckpt_fix.runtime.disk import durable, journal
from megatron_ckpt_fix.runtime.guard.random_streams import streams_in

pytestmark = pytest.mark.job

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)
HELPERS = [f"{verb}_{of}_state_dict" for verb in ("get", "set") for of in ("model", "optimizer")]


@pytest.fixture
def open_folder():
    """pytest's own folders shut other users out."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder)


@both_layouts
def test_every_storage_can_still_be_resized(layout, tmp_path):
    def work():
        model = torch.nn.BatchNorm1d(3)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.arange(6.0).view(2, 3)).sum().backward()
        optimizer.step()
        pytorch.save(tmp_path, model, optimizer, layout=layout)
        stream = torch.get_rng_state()
        assert list(streams_in(stream))
        moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
        for tensor in (*model.state_dict().values(), *moments, stream):
            tensor.untyped_storage().resize_(0)

    on_ranks(1, work)


@both_layouts
def test_a_failed_save_leaves_nothing_behind(layout, tmp_path):
    def work():
        job = new_job("fsdp2", steps=1)
        for name, rank in (
            ("torch.save", 0),
            ("torch.save", 1),
            ("os.fsync", 1),
            ("os.replace", 0),
        ):
            full = mock.patch(name, side_effect=OSError("No space left"))
            failing = full if dist.get_rank() == rank else mock.MagicMock()
            with pytest.raises(CheckpointFixError, match="No space left"), failing:
                pytorch.save(tmp_path, **job.parts, layout=layout)
            dist.barrier()
            assert not os.listdir(tmp_path), name
            dist.barrier()

    on_ranks(2, work)


@both_layouts
def test_permissions_are_kept_and_obeyed(layout, open_folder):
    def work():
        save(open_folder / "so that all is imported", layout=layout)
        pytorch.load(open_folder / "so that all is imported", **new_job().parts)
        with as_a_user():
            save(folder := open_folder / "run" / "step", layout=layout)
            for file in folder.iterdir():
                file.chmod(0o600)
            folder.parent.chmod(0o311)
            old = save(folder, layout=layout)
            folder.parent.chmod(0o700)
            assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}
            (folder / "rank0.pt").chmod(0o400)
            job = new_job(steps=3)
            with pytest.raises(PermissionError, match=r"rank0\.pt"):
                pytorch.save(folder, **job.parts, layout=layout)
            pytorch.load(folder, **job.parts)
            assert snapshot(job) == old

    on_ranks(1, work)


@pytest.mark.parametrize("wrapped", [False, True])
def test_torchs_four_helpers_do_not_make_an_optimizer_dmuon(wrapped, tmp_path):
    def work():
        sys.modules["trainer"] = module = types.ModuleType("trainer")
        for name in HELPERS:
            own = lambda *arguments, options=None: {}  # noqa: E731
            setattr(module, name, own if wrapped else getattr(torchs, name))
        model = torch.nn.Linear(2, 2)
        optimizer = type("Own", (torch.optim.AdamW,), {"__module__": "trainer"})(model.parameters())
        pytorch.save(tmp_path, model, optimizer)
        assert not optimizer.state

    on_ranks(1, work)
    assert json.loads((tmp_path / "metadata.json").read_text())["layout"] == "sharded"


def test_a_tracker_is_written_where_stock_can_and_only_there(open_folder):
    def write(path, text):
        with durable.replacing(path) as name, open(name, "w") as file:
            file.write(text)

    def work():
        with as_a_user():
            (run := open_folder / "run").mkdir()
            os.umask(0o027)
            write(tracker := run / "tracker", "1")
            assert tracker.stat().st_mode & 0o777 == 0o640
            run.chmod(0o555)
            write(tracker, "2")
            run.chmod(0o755)
            tracker.chmod(0o444)
            with pytest.raises(PermissionError, match="run/tracker"):
                write(tracker, "3")
            assert tracker.read_text() == "2"
            tracker.chmod(0o644)
            os.link(tracker, other := run / "other")
            write(tracker, "4")
            assert (other.read_text(), len(os.listdir(run))) == ("4", 2)

    on_ranks(1, work)


def test_deeply_nested_json_is_no_journal(tmp_path):
    (tmp_path / "metadata.json").write_text("[" * 200_000)
    assert journal.read_journal(tmp_path) is None
