"""Reading the next samples of datasets that resist it. tests/loops has Megatron's own."""

import argparse
import json
import os
import random
import socket
import time
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import TESTS

from megatron_ckpt_fix.runtime.guard import loop_hooks, loop_progress, same_run
from megatron_ckpt_fix.runtime.guard.random_streams import live_streams
from megatron_ckpt_fix.runtime.guard.same_run import data, isolation


@pytest.fixture(autouse=True)
def no_loop():
    yield
    loop_progress.shared.clear()


class MegatronPretrainingSampler(SimpleNamespace):
    """The guard knows it by its name."""


class Dataset:
    def __init__(self, read):
        self._read = read

    def __getitem__(self, index):
        return self._read(index)


class RandomSeedDataset(SimpleNamespace):
    pass


def train():
    """Stands for Megatron-LM's."""


train.__module__ = "megatron.training.training"


def described(dataset, start=0, now=8, total=100, rank=0, **options):
    """By a loop that began at sample `start`, and has come to `now`."""
    options = {"train_samples": total, **options}
    args = argparse.Namespace(iteration=0, consumed_train_samples=start, **options)
    sampler = MegatronPretrainingSampler(
        total_samples=total, consumed_samples=start, data_parallel_rank=rank
    )
    batches = SimpleNamespace()
    data.note_loader(batches, SimpleNamespace(dataset=dataset, batch_sampler=sampler))
    sampler.consumed_samples += 5  # The loader fetches ahead.
    _loop = loop_hooks.announce_lm_loop(train, args, args, [None, batches])
    args.consumed_train_samples = now
    return same_run.describe(resumed=start == now)


def between(before, after, now=8, total=100):
    runs = described(before, 0, now, total), described(after, now, now)
    return same_run.compare(*({"tensors": {}, "run": run} for run in runs))


def run_of_the_sample(first=0, **changes):
    rows = [
        {"tokens": torch.arange(n, n + 3), "mask": torch.ones(2), "text": f"row {n}", "ids": [n]}
        for n in range(first, first + 100)
    ]
    options = {"params_dtype": torch.bfloat16, "moe_layer_freq": [0, 1] * 40, "rotary_base": 10000}
    return described(rows, 8, 8, **options | changes)


def test_the_stored_sample_is_still_compared():
    saved = {"tensors": {}, "run": json.loads((TESTS / "samples/guard-v1/run.json").read_text())}
    same = same_run.compare(saved, {"tensors": {}, "run": run_of_the_sample()})
    assert same == (["data", "settings"], [], [], {}, {})
    other = same_run.compare(saved, {"tensors": {}, "run": run_of_the_sample(1, rotary_base=5)})
    assert other.differences.keys() == {"data", "settings"}


def test_the_same_samples_under_other_paths_and_with_a_new_key():
    before = Dataset(lambda index: {"text": f"row {index}", "file": "/a/b"})
    after = Dataset(lambda index: {"text": f"row {index}", "file": "/c/b", "new": torch.ones(1)})
    assert "data" in between(before, after).equal


@pytest.mark.parametrize("changed", [8, 11, 72])
def test_a_changed_sample_soon_or_later(changed):
    other = torch.arange(100)
    other[changed] = 0
    (text,) = between(torch.arange(100), other).differences["data"]
    assert "the next samples" in text and "no option shows why" in text


def test_at_the_end_of_the_data_the_last_samples_stand_in():
    assert "data" in between(torch.arange(8), torch.arange(100), total=8).equal
    (text,) = between(torch.arange(8), -torch.arange(100), total=8).differences["data"]
    assert "before this point" in text and "number of samples is 100, was 8" in text


def test_only_the_first_data_parallel_rank_reads():
    assert "data" not in described(torch.arange(100), rank=1)


def test_a_new_phase_is_meant_to_have_other_data():
    run = described(torch.arange(100), phase_transition_iterations=[0])
    assert run["data_unread"] == "a new phase begins"


def test_no_generator_counter_file_or_connection_moves(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(200)))
    ours, theirs = socket.socketpair()
    calls, streams = [], live_streams()
    with ours, theirs, (tmp_path / "rows").open("rb", buffering=0) as rows:

        def read(index):
            calls.append((random.random(), numpy.random.rand(), torch.rand(1)))
            os.write(ours.fileno(), b"request")
            rows.seek(index)
            return rows.read(4)

        assert len(described(Dataset(read))["data"]["next"]) == 6
        assert (calls, rows.tell(), live_streams()) == ([], 0, streams)
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


def test_a_seeded_dataset_is_compared_with_its_seed():
    def seeded(seed):
        return RandomSeedDataset(dataset=Dataset(lambda _: torch.rand(2)), base_seed=seed)

    assert "data" in between(seeded(1), seeded(1)).equal
    assert "data" in between(seeded(1), seeded(2)).differences


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda _: torch.rand(1), "its samples vary from one reading to the next"),
        (lambda _, own=iter(range(99)): next(own), "its samples vary from one reading to the next"),  # noqa: B008
        (lambda _: object(), "its samples hold neither numbers nor text"),
        (lambda _: {}["secret"], "reading raised KeyError"),
        (lambda _: os._exit(1), "reading it crashed"),
    ],
)
def test_what_cannot_be_read_is_not_compared(read, reason):
    found = between(Dataset(read), torch.arange(100))
    assert (found.left_out, found.differences) == ([f"data ({reason})"], {})


def test_a_dataset_that_hangs_does_not_hold_up_the_save(monkeypatch):
    monkeypatch.setattr(isolation, "SECONDS", 0.1)
    assert described(Dataset(lambda _: time.sleep(60)))["data_unread"].endswith("over 0.1 s")
