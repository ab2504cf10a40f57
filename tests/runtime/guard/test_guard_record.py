"""`ckpt_guard.json`, against a state that can be built again without Megatron."""

import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from merged_ranks import merged
from support import TESTS

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.runtime.disk import guard_record
from megatron_ckpt_fix.runtime.guard import local_checkpoints
from megatron_ckpt_fix.runtime.guard.announcing import Evidence, Origin, reduce_and_judge
from megatron_ckpt_fix.runtime.guard.snapshot import Snapshot
from megatron_ckpt_fix.runtime.guard.verdict import Intent, Verdict
from megatron_ckpt_fix.runtime.storage.local_files import read_local_file

SAMPLE = TESTS / "samples" / "guard-v1"


def snapshot_of_a_toy(step=7.0, dtype=torch.float32, **more):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    for param in model.parameters():
        values = torch.arange(param.numel()).view_as(param) - 1.5
        param.data.copy_(values)
        moments = {"exp_avg": (values / 4).to(dtype), "exp_avg_sq": values**2, **more}
        optimizer.state[param] = {"step": torch.tensor(step), **moments}
    snapshot = Snapshot([model], {})
    snapshot.add_weights()
    snapshot.add_optimizer_state([optimizer])
    return snapshot.as_plain()


def judge(saved, snapshots):
    return Verdict(saved, merged(snapshots), [Intent(True, True, True, False)])


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_version_1_still_verifies(one_rank):
    saved = guard_record.read(SAMPLE)
    assert str(judge(saved, [snapshot_of_a_toy()])).startswith("resume verified: 8 tensors, steps.")
    assert "step is 8, was 7" in str(judge(saved, [snapshot_of_a_toy(8.0)]))


def test_version_1_of_a_local_checkpoints_snapshot_still_verifies(one_rank):
    stored = read_local_file(TESTS / "samples/local-v1/iter_0000007_0_local.pt").ckpt_guard
    saved = local_checkpoints.reduce_stored(stored)()
    assert str(judge(saved, [snapshot_of_a_toy()])).startswith("resume verified: 8 tensors, steps.")
    assert "step is 8, was 7" in str(judge(saved, [snapshot_of_a_toy(8.0)]))
    with pytest.raises(CheckpointFixError, match="from a newer"):
        local_checkpoints.reduce_stored({"version": 2})()


def test_a_comparison_that_fails_is_a_warning(one_rank, caplog):
    origin = Origin("here", "", guard_record.read(SAMPLE) | {"facts": [["unknown"]]})
    reduce_and_judge([Evidence(origin, Snapshot([], {}), Intent(False, False, False, False))])
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "not verified" in record.message


def test_a_failed_kernel_is_raised_as_it_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "synchronize", mock.Mock(side_effect=RuntimeError("CUDA error"))
    )
    with pytest.raises(RuntimeError, match="CUDA error"), Snapshot([], {}).reading():
        pass


def test_state_that_is_gone_or_rounded(one_rank):
    saved = merged([snapshot_of_a_toy(largest=torch.ones(9))]).record
    assert "state is missing (bias largest, weight largest)" in str(
        judge(saved, [snapshot_of_a_toy()])
    )
    rounded = judge(guard_record.read(SAMPLE), [snapshot_of_a_toy(dtype=torch.bfloat16)])
    assert rounded.problems == ["first moments lost their float32 bits (weight, bias)"]


def test_a_rank_whose_random_state_was_not_saved_is_not_claimed(one_rank):
    snapshots = [snapshot_of_a_toy() | {"random": each} for each in ({"torch": ["a"]}, {})]
    verdict = judge(merged(snapshots).record, [snapshots[0]] * 2)
    assert "RNG of torch on some ranks (not saved)" in str(verdict)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda found: found | {"version": 2}, "from a newer"),
        (lambda found: found | {"record": found["record"] | {"ranks": 2}}, "fails its CRC-32"),
        (lambda found: [], "is damaged"),
    ],
)
def test_a_bad_record_is_refused(change, reason, tmp_path):
    file = shutil.copytree(SAMPLE, tmp_path / "copy") / "ckpt_guard.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))
    with pytest.raises(CheckpointFixError, match=reason):
        guard_record.read(file.parent)
