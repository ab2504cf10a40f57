"""A `StatefulDataLoader` that is saved at or near an epoch's end, in loops of several habits."""

import dataclasses
from unittest import mock

import pytest
import torch
from plain_jobs import on_ranks, said, warnings
from torch import nn
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from megatron_ckpt_fix import CheckpointFixError, pytorch
from megatron_ckpt_fix.pytorch import _position

pytestmark = pytest.mark.job

ROWS = torch.arange(7.0)[:, None]


class Stream(data.IterableDataset):
    """Its state begins afresh once a pass has ended."""

    epoch = done = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.done < len(ROWS):
            self.done += 1
            yield ROWS[(self.done + self.epoch) % len(ROWS)]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def own_generator():
    return torch.Generator().manual_seed(torch.initial_seed())


ORDERS = {
    "distributed": lambda: {"sampler": data.DistributedSampler(ROWS)},
    "stateful": lambda: {"sampler": StatefulDistributedSampler(ROWS)},
    "stream": lambda: {"dataset": Stream()},
    "plain": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": own_generator()},
    "torch": lambda: {"sampler": data.RandomSampler(ROWS)},
    "torch-generator": lambda: {"sampler": data.RandomSampler(ROWS, generator=own_generator())},
}
WITH_EPOCH, WITHOUT_EPOCH = list(ORDERS)[:3], list(ORDERS)[3:6]
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 1, "persistent_workers": True},
}


@dataclasses.dataclass
class Loop:
    """Three epochs with dropout. It saves in the second."""

    order: str
    saves: str  # After the "first" or "last" batch, after the "end" of the pass, or at the "top".
    resumes: str  # In the "same" epoch, which is in `extra`, or in the "next".
    workers: str = "none"
    drop_last: bool = False
    sets_epoch: bool = True

    def run(self, folder, resume):
        """What it has seen since the save."""
        torch.manual_seed(2 if resume else 1)
        model, seen = nn.Sequential(nn.Linear(1, 4), nn.Dropout()), []
        options = {"dataset": ROWS, **ORDERS[self.order](), **WORKERS[self.workers]}
        loader = StatefulDataLoader(batch_size=2, drop_last=self.drop_last, **options)
        holder = options.get("sampler", options["dataset"])
        last = (len(ROWS) // 2 + (not self.drop_last)) if self.order == "stream" else len(loader)

        def save_at(moment, epoch):
            if (moment, epoch) == (self.saves, 1) and not resume:
                extra = {"epoch": epoch} if self.resumes == "same" else {}
                pytorch.save(folder, model, data=loader, extra=extra)
                seen.clear()

        first = pytorch.load(folder, model, data=loader).extra.get("epoch", 2) if resume else 0
        for epoch in range(first, 3):
            if self.sets_epoch and hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
            save_at("top", epoch)
            for number, batch in enumerate(loader, 1):
                seen.append(model(batch).tolist())
                save_at({1: "first", last: "last"}.get(number), epoch)
            save_at("end", epoch)
        assert type(loader) is StatefulDataLoader and "set_epoch" not in vars(holder)
        return seen

    def outcome(self, folder, saving=None):
        """In a rank: whether the resume is exact, and its warnings."""
        with saving or mock.patch.dict({}):
            straight = self.run(folder, False)
        said.clear()
        assert straight
        return self.run(folder, True) == straight, "".join(warnings())


def check_exact(loops, folder, ranks=1, saving=None):
    def work():
        for loop in loops:
            assert loop.outcome(folder, saving) == (True, ""), loop

    on_ranks(ranks, work, timeout=300)


def released_format():
    position_of = _position.position_of
    return mock.patch.object(
        _position,
        "position_of",
        lambda loader: {k: v for k, v in position_of(loader).items() if k != "generators"},
    )


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.sample(workers=["none"], drop_last=[False])
def test_every_habit_that_can_be_told_resumes_exactly(workers, drop_last, tmp_path):
    habits = [("first", "same"), ("last", "same"), ("end", "next")]
    loops = [Loop(order, *habit) for order in WITH_EPOCH + WITHOUT_EPOCH for habit in habits]
    loops += [Loop(order, "last", "next") for order in WITH_EPOCH]
    loops += [Loop(order, "top", "same") for order in ("distributed", "shuffle")]
    loops += [Loop("stateful", "end", "next", sets_epoch=False)]
    loops += [Loop(order, "end", "next") for order in ("torch", "torch-generator")]
    loops += [Loop("torch", "last", "same")]
    if workers != "none":  # Each worker would read the whole stream.
        loops = [loop for loop in loops if loop.order != "stream"]
    check_exact(
        [dataclasses.replace(loop, workers=workers, drop_last=drop_last) for loop in loops],
        tmp_path,
    )


def test_the_next_epoch_is_whole_on_two_ranks(tmp_path):
    check_exact([Loop("distributed", "last", "next"), Loop("stateful", "end", "next")], tmp_path, 2)


@pytest.mark.parametrize("workers", ["none", "two"])
@pytest.mark.sample(workers=["none"])
def test_a_position_without_generators_resumes_exactly(workers, tmp_path):
    loops = (
        Loop("distributed", "last", "next", workers),
        Loop("generator", "first", "same", workers),
    )
    check_exact(loops, tmp_path, saving=released_format())


def test_what_cannot_be_mended_gets_a_warning(tmp_path):
    empty = "its first pass is empty"
    expected = [(Loop(order, "last", "next"), empty) for order in WITHOUT_EPOCH] + [
        (Loop("distributed", "last", "next", sets_epoch=False), empty),
        (Loop("stateful", "top", "same"), empty),
        (Loop("distributed", "first", "next"), "within epoch 1, and the loop resumes in epoch 2"),
        (Loop("torch", "first", "same"), "RandomSampler cannot restore its order"),
        (Loop("torch-generator", "last", "same"), "RandomSampler cannot restore its order"),
    ]

    def work():
        for loop, words in expected:
            is_exact, warning = loop.outcome(tmp_path)
            assert not is_exact and words in warning and "[data]" in warning, (loop, warning)
        is_exact, warning = Loop("torch-generator", "end", "next").outcome(
            tmp_path, released_format()
        )
        assert not is_exact and "cannot restore its order" in warning
        with mock.patch.dict("os.environ", MEGATRON_CKPT_FIX_STRICT="data"):
            assert empty in Loop("shuffle", "last", "next").outcome(tmp_path)[1]  # It may be exact.
            with pytest.raises(CheckpointFixError, match="within epoch 1"):
                Loop("distributed", "first", "next").outcome(tmp_path)

    on_ranks(1, work)


def test_an_empty_pass_is_noted_even_if_the_loop_stores_its_epoch(tmp_path):
    def work():
        for order in ("shuffle", "distributed"):
            assert Loop(order, "last", "same").outcome(tmp_path) == (True, "")
            assert "its first pass is empty" in str(said)

    on_ranks(1, work)


def test_a_later_position_replaces_the_loaded_one(tmp_path):
    def work():
        model, sampler = nn.Linear(1, 1), data.DistributedSampler(ROWS)
        loader = StatefulDataLoader(ROWS, batch_size=2, sampler=sampler)
        batches = iter(loader)
        next(batches)
        early = loader.state_dict()
        assert len([next(batches) for _ in range(3)]) == len(loader) - 1
        pytorch.save(tmp_path, model, data=loader)
        for _ in range(2):
            pytorch.load(tmp_path, model, data=loader)
        loader.load_state_dict(early)
        sampler.set_epoch(1)
        assert len(list(loader)) == 3 and not warnings()
        assert type(loader) is StatefulDataLoader and "set_epoch" not in vars(sampler)

    on_ranks(1, work)
