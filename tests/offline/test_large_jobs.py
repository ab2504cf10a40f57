"""The limits leave room for a job of 10,000 ranks, and for a large vocabulary."""

import argparse

import large_job
import pytest
import torch
from commands import differences, findings, report

from tools.synthetic import write


def with_vocabulary(folder, tokenizer):
    arguments = argparse.Namespace(tokenizer=argparse.Namespace(**tokenizer))
    return write(folder, {"w": torch.ones(2)}, {"iteration": 1, "args": arguments})


def test_a_vocabulary_of_200_000_entries_in_the_common_state(tmp_path):
    folder = with_vocabulary(tmp_path / "c", large_job.tokenizer(200_000))
    assert findings(folder, "--quick") == {}


@pytest.mark.full("each command reads a million values")
def test_such_a_vocabulary_is_compared_and_converted(tmp_path):
    tokenizer = large_job.tokenizer(200_000)
    tokenizer["inner"] = dict(tokenizer)  # As where a wrapper and its tokenizer share the tables.
    a = with_vocabulary(tmp_path / "a", tokenizer)
    assert report("convert", a, tmp_path / "b", "--weights-only")["status"] == 0
    found = differences(a, tmp_path / "b")
    assert sorted(found) == ["common.args.no_save_optim", "common.args.no_save_rng"]


@pytest.mark.full("it writes 140 MB")
def test_the_random_state_of_10_000_ranks_in_version_1(tmp_path):
    entries = {"rng_state/shard_0.0_1.1": large_job.streams_of_version_1(10_000)}
    folder = write(tmp_path / "c", entries)
    assert findings(folder) == {}
    with open(folder / "__0_0.distcp", "r+b") as file:
        file.seek(70 << 20)
        file.write(b"\0" * 8)
    assert "fails its CRC-32" in findings(folder)["damaged"]


@pytest.mark.full("an index of a million entries takes half a minute and 2 GB")
def test_the_index_and_sidecar_of_10_000_ranks(tmp_path):
    folder = large_job.checkpoint(tmp_path / "c", 10_000)
    (folder / "__9999_1.distcp").unlink()
    assert findings(folder, "--quick") == {"damaged": f"{folder}/__9999_1.distcp is missing"}
