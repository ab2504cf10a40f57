"""Local non-persistent checkpoints on two ranks, on stock and fixed."""

import fractions
import json
import os
from unittest import mock

import pytest
import torch
from support import in_job
from test_saved_folder import flip, new_folder, of_all_ranks, on_rank_0

from megatron_ckpt_fix.runtime.errors import Damaged
from megatron_ckpt_fix.runtime.storage.local_files import read_local_file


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


@pytest.fixture(scope="module")
def seen(tmp_path_factory, resiliency):
    if not resiliency:
        pytest.skip("this release is not tested with nvidia-resiliency-ext")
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
