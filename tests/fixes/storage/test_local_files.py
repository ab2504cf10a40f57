"""Local non-persistent checkpoints on two ranks, on stock and fixed: their checks and guard."""

import fractions
import json
import logging
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import in_job
from test_saved_folder import flip, new_folder, of_all_ranks, on_rank_0

from megatron_ckpt_fix.runtime.errors import Damaged
from megatron_ckpt_fix.runtime.storage.local_files import read_local_file
from tools.releases import RESILIENCY, unpack_resiliency


def outcomes(checkpoint):
    """On each rank: `old`, `wrong`, or the error."""
    import toy

    template = {k: v for k, v in toy.state(0).items() if k not in ("iteration", "scheduler")}
    with mock.patch.object(toy, "load", lambda _: checkpoint.load(template)):
        return of_all_ranks(toy.outcome(None))


def saved(asynchronous=False, **options):
    import local
    import toy

    checkpoint = local.Checkpoint(new_folder(), **options)
    checkpoint.save(toy.state(toy.OLD), asynchronous)
    return checkpoint


def flipped():
    found, report = [], new_folder() / "report"
    os.environ["MEGATRON_CKPT_FIX_REPORT"] = str(report)
    for checkpoint in (saved(algo="atomic"), saved(asynchronous=True, replicated=True)):
        whole = outcomes(checkpoint)
        on_rank_0(lambda: flip(checkpoint.file(1)))  # noqa: B023
        found.append([whole, outcomes(checkpoint)])
    on_rank_0(checkpoint.file(1).unlink)
    from_replica = outcomes(checkpoint)
    lines = report.read_text().splitlines() if report.exists() else []
    return {"outcomes": found, "from replica": from_replica, "report": list(map(json.loads, lines))}


def is_stock():
    return bool(os.environ["MEGATRON_CKPT_FIX_DISABLE"])


def job_and_checkpoints(seed):
    """The selftest's job, the checkpoints of stock's save and of ours, and `selftest.saving`."""
    import local

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job
    from megatron_ckpt_fix.selftest.scenarios import Scenario

    job, scratch = Job(Scenario("", "fused", dp=2), seed), Path(os.environ["SCRATCH"])
    stock, ours = (local.Checkpoint(scratch / name, replicated=True) for name in ("stock", "ours"))
    return job, stock, ours, saving


def trained():
    job, stock, ours, saving = job_and_checkpoints(seed=1)
    job.train_step(1)
    checkpoint = stock if is_stock() else ours
    metadata = saving._content_metadata(job.scenario)
    checkpoint.save(saving._sharded_state(job, metadata, False, True), asynchronous=True)
    on_rank_0(lambda: shutil.rmtree(checkpoint.folder / "0"))  # It comes back on another node.
    return [float(job.train_step(step)[0]) for step in (2, 3)]


def resumed():
    """For each resume: the losses, and what was logged."""
    job, stock, ours, saving = job_and_checkpoints(seed=2)
    handler, common = (
        logging.Handler(),
        {"content_metadata": saving._content_metadata(job.scenario)},
    )
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)

    def resume(checkpoint, tamper=lambda: None):
        said = []
        handler.emit = lambda record: said.append(record.getMessage())
        saving.dist_checkpointing = SimpleNamespace(
            load_common_state_dict=lambda _: common, load=lambda state, _: checkpoint.load(state)
        )
        saving.load(job, checkpoint.folder)
        tamper()
        return [float(job.train_step(step)[0]) for step in (2, 3)], said

    if is_stock():
        return [resume(ours)]
    weight = job.gpt.decoder.final_layernorm.weight
    return resume(ours), resume(stock), resume(ours, lambda: weight.data.add_(1))


@pytest.fixture(scope="module")
def seen(tmp_path_factory, resiliency, is_sample):
    if is_sample and not resiliency:
        pytest.skip("the newest release stands in")
    resiliency = resiliency or unpack_resiliency(sys.executable, min(RESILIENCY))
    scratch = str(tmp_path_factory.mktemp("folders"))
    with in_job(__name__, ranks=2, path=resiliency, SCRATCH=scratch) as jobs:
        yield jobs


@pytest.mark.release
@pytest.mark.job
def test_a_damaged_local_file_is_refused_on_every_rank(seen):
    stock, fixed = (each["outcomes"] for each in seen["flipped"])
    assert stock == [[["old", "old"], ["old", "wrong"]]] * 2
    for whole, damaged in fixed:
        assert whole == ["old", "old"]
        for error in damaged:
            assert error.startswith("refused: ") and "_1_local.pt is damaged" in error
            assert "Remove that file" in error


@pytest.mark.release
@pytest.mark.job
def test_once_it_is_removed_its_replica_is_loaded(seen):
    assert [each["from replica"] for each in seen["flipped"]] == [["old", "old"]] * 2


@pytest.mark.release
@pytest.mark.job
def test_each_save_and_each_whole_load_is_reported_once(seen):
    lines = [line for line in seen["flipped"][1]["report"] if line["event"] in ("save", "load")]
    assert {(line["format"], line["iteration"]) for line in lines} == {("local", 3)}
    events = [(line["event"], line.get("asynchronous")) for line in lines]
    assert events == [("save", False), ("save", True), *[("load", None)] * 3]


@pytest.mark.release
@pytest.mark.job
def test_a_resume_from_a_local_checkpoint_ends_in_a_verdict(seen):
    losses, with_fixes = seen["trained"]
    stock, (ours, stocks, tampered) = seen["resumed"]
    assert losses == with_fixes == ours[0] == stocks[0] != tampered[0]
    assert stock == [[losses, []]]  # It reads what we wrote.
    for (_, (line,)), words in (
        (ours, "resume verified: "),
        (stocks, "resume not verified: "),
        (tampered, "resume is not exact: weights differ (decoder.final_layernorm.weight)"),
    ):
        assert words in line and "Loaded from the local checkpoint" in line


@pytest.fixture
def file(tmp_path):
    torch.save({"weight": torch.arange(7.0, 11.0), "own": fractions.Fraction(1, 3)}, tmp_path / "f")
    return tmp_path / "f"


def test_a_class_of_the_jobs_own_loads_as_on_stock(file):
    assert read_local_file(file)["own"] == fractions.Fraction(1, 3)


def test_no_flipped_bit_changes_what_is_read(file):
    """Checking the CRCs first would not do: one bit of the directory makes torch skip a record."""
    content, whole, found = file.read_bytes(), repr(read_local_file(file)), set()
    with open(file, "r+b", buffering=0) as writer:
        for at, byte in enumerate(content):
            os.pwrite(writer.fileno(), bytes([byte ^ 16]), at)
            try:
                found.add(repr(read_local_file(file)))
            except Damaged:
                found.add("refused")
            os.pwrite(writer.fileno(), bytes([byte]), at)
    assert found == {whole, "refused"}


@pytest.mark.parametrize("size", [0, 100, 1000])
def test_a_truncated_file_is_refused(file, size):
    os.truncate(file, size)
    with pytest.raises(Damaged, match=r"is damaged: .* Remove that file"):
        read_local_file(file)
