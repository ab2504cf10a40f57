"""Every stop of every sampler, on each release's own source. tests/loops has the real loops."""

import ast
import functools
import itertools
import multiprocessing
import os
import random
import sys
import typing
from types import SimpleNamespace

import numpy
import pytest
import torch
from expectations import bridge_has_fault, has_fault

from megatron_ckpt_fix.engine.plan import plan
from megatron_ckpt_fix.engine.rewrite import rewrite
from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.fixes.exact._loaders import BRIDGE_SAMPLERS, LM_SAMPLERS
from megatron_ckpt_fix.runtime.errors import CheckpointFixError
from megatron_ckpt_fix.runtime.exact import samplers as helpers
from megatron_ckpt_fix.runtime.guard.loop_progress import Loop, Progress
from megatron_ckpt_fix.runtime.guard.same_run import Findings, data
from tools import releases
from tools.sources import tree_at

pytestmark = pytest.mark.network

IN_BRIDGE = {f"bridge-{versions[0]}": core for core, versions in releases.BRIDGE.items()}
LOOPS = [*(f"lm-{release}" for release in releases.WITH_MEGATRON_LM), *IN_BRIDGE]
EXTRA, TAIL = "cyclic-sampler-drops-extra-batch", "batch-sampler-repeats-tail"
SEED = "workers-resume-with-first-seed"


def each_loop(*sampled, of=LOOPS):
    def mark(test):
        return pytest.mark.sample(loop=sampled)(pytest.mark.parametrize("loop", of)(test))

    return mark


def is_faulty(loop, fix):
    name, version = loop.split("-")
    return (has_fault if name == "lm" else bridge_has_fault)(fix, version)


@functools.cache
def samplers_of(loop, fixed):
    """The module without its imports, which would need that release's whole environment."""
    if loop in IN_BRIDGE:
        name, root = BRIDGE_SAMPLERS, releases.unpack_bridge_source(sys.executable, IN_BRIDGE[loop])
    else:
        name, root = LM_SAMPLERS, releases.unpack_source(sys.executable, loop.removeprefix("lm-"))
    tree = tree_at(root)
    steps = [step for fix in FIXES if name in fix.modules for step in plan(fix, tree).steps]
    splices = [step.splice for step in steps if fixed and step.change.place.module == name]
    module = ast.parse(rewrite(tree.source(name).text, splices))
    module.body = [s for s in module.body if isinstance(s, ast.ClassDef | ast.FunctionDef)]
    known = vars(typing) | vars(torch.utils.data) | vars(helpers) | {"np": numpy}
    known |= {each.__name__: each for each in (functools, multiprocessing, os, random)}
    exec(compile(module, name, "exec"), known)
    return SimpleNamespace(**known)


def cyclic(loop, fixed, consumed, total, micro, rank, ranks, sharding, dataset=None):
    kind = samplers_of(loop, fixed).MegatronPretrainingRandomSampler
    return kind(dataset, total, consumed, micro, rank, ranks, sharding)


def batched(loop, fixed, consumed, total, size, rank, ranks, drop_last):
    kind = samplers_of(loop, fixed).MegatronPretrainingBatchSampler
    torch.default_generator.manual_seed(0)  # The order's seed.
    return kind(total, consumed, 1, size, rank, ranks, drop_last, not drop_last)


def read(loader, count):
    """As the loops do. Where they would wait forever, this comes up short."""
    return list(itertools.islice((batch for _ in range(count + 1) for batch in loader), count))


def wrong_stops(make, size, stops):
    """On stock and with the fixes. `make` takes whether it is fixed, and the consumed samples."""
    straight = read(make(False, 0), 2 * stops)
    assert read(make(True, 0), 2 * stops) == straight and len(straight) == 2 * stops
    return [
        [n for n in range(1, stops) if read(make(fixed, n * size), stops) != straight[n:][:stops]]
        for fixed in (False, True)
    ]


def layouts(most_ranks=3):
    return [(rank, ranks) for ranks in range(1, most_ranks + 1) for rank in range(ranks)]


@each_loop("lm-0.21.0", "bridge-0.6.2")
def test_the_cyclic_sampler_resumes_at_every_stop(loop):
    faults = 0
    for (rank, ranks), micro, sharding in itertools.product(layouts(), (1, 2, 3), (False, True)):
        size = micro * ranks
        for total in range(size, 4 * size):
            shape = total, micro, rank, ranks, sharding
            on_stock, fixed = wrong_stops(lambda *how: cyclic(loop, *how, *shape), size, 10)  # noqa: B023
            assert fixed == [], shape
            faults += len(on_stock)
    assert bool(faults) == is_faulty(loop, EXTRA)


@each_loop("bridge-0.4.2", "bridge-0.8.0", of=list(IN_BRIDGE))
def test_the_batch_sampler_resumes_at_every_stop(loop):
    faults = 0
    for (rank, ranks), each, drop_last in itertools.product(layouts(), (1, 2), (False, True)):
        size = each * ranks
        for total in range(size if drop_last else 1, 4 * size):
            shape = total, size, rank, ranks, drop_last
            on_stock, fixed = wrong_stops(lambda *how: batched(loop, *how, *shape), size, 10)  # noqa: B023
            assert fixed == [], shape
            faults += len(on_stock)
    assert bool(faults) == is_faulty(loop, TAIL)


@each_loop("lm-0.20.1")
def test_the_samplers_that_read_in_order_resume_up_to_the_very_end(loop):
    stock, fixed = samplers_of(loop, False), samplers_of(loop, True)
    kinds = {"MegatronPretrainingSampler": 1, "HybridCPMegatronPretrainingSampler": 2}
    for (rank, ranks), name in itertools.product(layouts(), kinds.keys() & vars(stock)):
        size = 2 * ranks * kinds[name]
        shape = (2, size, rank, ranks) if kinds[name] > 1 else (2, rank, ranks)
        for total in range(size, 4 * size):
            straight = list(getattr(stock, name)(total, 0, *shape))
            for stop in range(len(straight) + 1):
                assert list(getattr(fixed, name)(total, stop * size, *shape)) == straight[stop:]
        for module, consumed in ((stock, size), (fixed, size + 1)):
            with pytest.raises(AssertionError, match="no samples left"):
                getattr(module, name)(size, consumed, *shape)


def test_a_spent_loader_is_refused_only_if_the_job_trains_on():
    sampler = samplers_of("lm-0.21.0", True).MegatronPretrainingSampler(8, 8, 2, 0, 1)
    loader = SimpleNamespace(batch_sampler=sampler)
    helpers.refuse_if_spent(loader, 4, 4)
    helpers.refuse_if_spent(loader, 5, 4, SimpleNamespace(train=SimpleNamespace(skip_train=True)))
    with pytest.raises(CheckpointFixError, match="all 8 have been read by step 4 of 5"):
        helpers.refuse_if_spent(loader, 5, 4)
    with pytest.raises(AssertionError, match="all 8 of the validation set"):
        helpers.refuse_spent_validation([None, loader])


def test_a_set_that_is_smaller_than_a_batch_fails_only_if_it_is_read():
    sampler = cyclic("lm-0.21.0", True, 4, 3, 4, 0, 1, False)
    loader = SimpleNamespace(batch_sampler=sampler, persistent_workers=False)
    assert helpers.without_extra_draw(loader) is loader


@each_loop("bridge-0.8.0")
@pytest.mark.parametrize("sharding", [False, True])
def test_the_cyclic_sampler_goes_on_within_a_batch(loop, sharding, caplog):
    for total, (rank, ranks) in itertools.product(range(6, 20), layouts()):
        shape, size = (total, 2, rank, ranks, sharding), 2 * ranks
        for start in (n for n in range(1, 14) if n % size):
            with pytest.raises(AssertionError):
                read(cyclic(loop, False, start, *shape), 1)
            going = read(cyclic(loop, True, start, *shape), 12)
            assert len(going) == 12
            for stop in range(1, 6):
                assert read(cyclic(loop, True, start + stop * size, *shape), 6) == going[stop:][:6]
    assert ("may repeat some samples" in caplog.text) == sharding


@each_loop("lm-0.21.0")
def test_without_sharding_other_ranks_read_on_from_the_very_next_sample(loop):
    order = [index for (index,) in cyclic(loop, False, 0, 24, 1, 0, 1, False)]
    ranks = [read(cyclic(loop, True, 4, 24, 2, rank, 3, False), 4) for rank in range(3)]
    found = [each[step][at] for step in range(4) for at in range(2) for each in ranks]
    assert found == order[4:] + order[:4]


@each_loop("bridge-0.8.0", of=list(IN_BRIDGE)[2:])
def test_the_batch_sampler_goes_on_within_a_batch(loop):
    hangs = 0
    for total, start, drop_last in itertools.product(range(4, 14), (1, 2, 7), (False, True)):
        shape = total, 4, 1, 2, drop_last
        on_stock, going = (read(batched(loop, fixed, start, *shape), 12) for fixed in (False, True))
        # Before stock hangs, it may pad a batch that we fill.
        alike = on_stock if drop_last or len(on_stock) == 12 else on_stock[:-1]
        assert len(going) == 12 and going[: len(alike)] == alike
        hangs += len(on_stock) < 12
        for stop in range(1, 6):
            assert read(batched(loop, True, start + 4 * stop, *shape), 6) == going[stop:][:6]
    assert hangs


@pytest.mark.full("it imports Megatron")
@pytest.mark.parametrize("ramps", [False, True])
def test_a_ramp_up_does_not_rewind_the_hybrid_sampler(ramps, monkeypatch):
    from megatron.core import num_microbatches_calculator as calculators

    monkeypatch.setattr(calculators, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
    calculators.init_num_microbatches_calculator(0, [2, 2, 8] if ramps else None, 4, 1, 2)
    kind = samplers_of("lm-0.17.1", True).HybridCPMegatronPretrainingSampler
    straight, resumed = kind(40, 0, 1, 4, 1, 2), kind(40, 6, 1, 4, 1, 2)
    helpers.count_whole_steps(SimpleNamespace(batch_sampler=resumed), 3)
    assert (list(resumed) == list(straight)[3:]) == ramps


def described(sampler, size, start, now, dataset=None, **workers):
    """By a loop that began after `start` steps, and has come to `now`."""
    dataset = torch.arange(sampler.total_samples) if dataset is None else dataset
    batches = SimpleNamespace()
    data.note_loader(batches, SimpleNamespace(dataset=dataset, batch_sampler=sampler, **workers))
    begun, progress = (Progress(step, step * size, False) for step in (start, now))
    return data.describe(Loop(SimpleNamespace(), None, begun, batches), progress, start == now)


def is_called_equal(saved, live):
    findings = Findings([], [], [], {}, {})
    assert data.compare(saved, live, findings), findings
    return findings.equal == ["data"]


@pytest.fixture
def no_fork(monkeypatch):
    monkeypatch.setattr(data, "in_a_fork", lambda work: work())


@pytest.mark.parametrize(
    ("make", "loop", "shapes"),
    [
        (cyclic, "lm-0.21.0", [(total, 2, 0, 3, False) for total in (10, 12, 16, 22)]),
        (cyclic, "bridge-0.8.0", [(16, 2, 0, 3, False), (16, 2, 0, 3, True)]),
        (batched, "bridge-0.4.2", [(n, 6, 0, 3, d) for n in (12, 20) for d in (False, True)]),
        (batched, "bridge-0.8.0", [(20, 6, 0, 3, False), (20, 6, 0, 3, True)]),
    ],
)
def test_the_guard_warns_of_just_those_resumes_that_differ(make, loop, shapes, no_fork):
    for shape in shapes:
        on_stock, _ = wrong_stops(lambda *how: make(loop, *how, *shape), 6, 12)  # noqa: B023
        for stop, fixed in itertools.product(range(1, 12), (False, True)):
            if not (fixed or read(make(loop, fixed, 6 * stop, *shape), 1)):
                continue  # The job hangs.
            live = described(make(loop, fixed, 6 * stop, *shape), 6, stop, stop)
            for start in range(stop if fixed else 1):  # The saving job may itself have resumed.
                saved = described(make(loop, fixed, 6 * start, *shape), 6, start, stop)
                assert is_called_equal(saved, live) == (fixed or stop not in on_stock), shape


class Augmented:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, random.randrange(10**6)


def seeded_loader(loop, fixed, stop, ranks, workers, persistent):
    module = samplers_of(loop, fixed)
    dataset = module.RandomSeedDataset(Augmented(), 7)
    options = {"persistent_workers": persistent, "data_parallel_size": ranks, "pin_memory": False}
    build = module.build_pretraining_data_loader
    return build(dataset, stop * 2 * ranks, "cyclic", 2, workers, False, collate_fn=list, **options)


@pytest.mark.full("it starts many workers")
@pytest.mark.parametrize("loop", ["bridge-0.6.2", "bridge-0.8.0"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_seeded_dataset_and_the_guard_at_every_stop(loop, workers, persistent, ranks, no_fork):
    def make(fixed, stop):
        return seeded_loader(loop, fixed, stop, ranks, workers, persistent)

    def describe(loader, start, now):
        options = {"num_workers": workers, "persistent_workers": persistent}
        return described(loader.batch_sampler, 2 * ranks, start, now, loader.dataset, **options)

    straight, faults = read(make(False, 0), 10), 0
    assert read(make(True, 0), 10) == straight
    for stop, fixed in itertools.product(range(1, 7), (False, True)):
        is_exact = read(make(fixed, stop), 4) == straight[stop:][:4]
        saved, live = describe(make(fixed, 0), 0, stop), describe(make(fixed, stop), stop, stop)
        assert is_called_equal(saved, live) == is_exact >= fixed, (stop, fixed)
        faults += not is_exact
    if ranks == 2:  # Else the extra batch has a say too.
        assert bool(faults) == (is_faulty(loop, SEED) and workers > 0 and not persistent)


def draws(loader, count):
    """The generator's state after each batch."""
    batches = (batch for _ in range(count + 1) for batch in loader)
    return [torch.get_rng_state() for _ in itertools.islice(batches, count)]


@pytest.mark.parametrize("kind", ["cyclic", "batch"])
@pytest.mark.parametrize(("total", "ranks"), [(7, 1), (10, 3), (16, 3)])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.sample(workers=[0])
def test_a_resumed_loader_draws_when_an_unbroken_one_does(kind, total, ranks, workers):
    def make(stop):
        options = {"data_parallel_size": ranks, "global_batch_size": 2 * ranks, "seed": 1}
        options |= {"persistent_workers": workers > 0, "pin_memory": False}
        build = samplers_of("bridge-0.6.2", True).build_pretraining_data_loader
        return build(range(total), stop * 2 * ranks, kind, 2, workers, False, **options)

    straight, faults = draws(make(0), 11), 0
    for stop, fixed in itertools.product(range(1, 7), (False, True)):
        torch.set_rng_state(straight[stop - 1])
        found = draws(helpers.without_extra_draw(make(stop)) if fixed else make(stop), 4)
        is_exact = all(map(torch.equal, found, straight[stop:]))
        assert is_exact or not fixed, stop
        faults += not is_exact
    assert faults or (kind, total, workers) == ("batch", 10, 0)  # Each batch is a pass there.
