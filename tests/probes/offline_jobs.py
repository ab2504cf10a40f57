"""Saves, repairs and resumes real jobs for tests/offline, each when a test asks for it."""

import dataclasses
import functools
import sys
import tempfile
from pathlib import Path

from serving import serve

from megatron_ckpt_fix.offline.repair import repair
from megatron_ckpt_fix.offline.workers import Team
from megatron_ckpt_fix.parity.comparison import compare
from megatron_ckpt_fix.parity.trace import Trace
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed
from megatron_ckpt_fix.selftest.scenarios import FULLY, SCENARIOS, Scenario, Shape
from megatron_ckpt_fix.selftest.trial import _train

STOCK, FIXED = "all", ""
STALE = "stale-weights-with-overlapped-gather,uninitialised-padding"
GATED = Scenario("gated", "fused", dp=3, overlap=True, shape=Shape(qwen=True))


def load_and_save(scenario, source, target):
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, 7, resuming=True)
    saving.load(job, source, random=False)
    saving.save(job, target)


def store_plain_tensors(source, target):
    import torch
    from megatron.core.dist_checkpointing import load_plain_tensors

    loaded = load_plain_tensors(str(source))
    torch.save({key: value for key, value in loaded.items() if torch.is_tensor(value)}, target)


def save_with_manifest(folder):
    from megatron.core.dist_checkpointing import validation

    if hasattr(validation, "save_integrity_manifest"):
        validation.save_integrity_manifest(str(folder))


def verify_manifest(folder):
    from megatron.core.dist_checkpointing import validation

    if hasattr(validation, "save_integrity_manifest"):
        validation.verify_integrity_manifest(str(folder))


def outcome(healthy, candidate):
    result = compare(healthy, candidate)
    assert list(result.steps) == [5, 6, 7, 8]
    return "drift" if result.mismatches else "exact"


def main(folder, kept):
    machine.prepare("fused", False)
    launcher = Launcher("fused", False, folder, fork=True)

    def run(disable, function, *arguments):
        ranks = arguments[0].ranks if isinstance(arguments[0], Scenario) else 1
        return launcher.run(functools.partial(function, *arguments), ranks, disable, "run")

    def saved(name, saver):
        (path,) = kept.glob(f"checkpoint-{name}.{saver}.*")
        return path

    def train(disable, scenario, done, source, target):
        trace = Path(tempfile.mkdtemp(dir=folder))
        run(disable, _train, scenario, done, source, target, trace)
        return Trace(trace)

    def resumed_by_stock(scenario, source):
        try:
            return train(STOCK, scenario, range(4, 8), source, None)
        except RankFailed as error:
            return str(error)

    def repaired_and_resumed(name):
        scenario, source = SCENARIOS[name], saved(name, "stock")
        run(STOCK, save_with_manifest, source)
        repair(str(source), str(folder / name), Team())
        run(STOCK, verify_manifest, folder / name)
        traces = [resumed_by_stock(scenario, each) for each in (source, folder / name)]
        healthy = resumed_by_stock(scenario, saved(name, "fixed"))
        return [t if isinstance(t, str) else outcome(healthy, t) for t in traces]

    one_rank = dataclasses.replace(GATED, dp=1, overlap=False)
    two_ranks = Scenario("tp2", "fused", FULLY, tp=2, shape=GATED.shape)
    staged = dataclasses.replace(two_ranks, tp=1, pp=2)
    recipes = {
        "gated": lambda to: train(FIXED, GATED, range(6), None, to),
        "gated-stale": lambda to: train(STALE, GATED, range(6), None, to),
        "gated-dp1": lambda to: run(FIXED, load_and_save, one_rank, made("gated"), to),
        "tp2": lambda to: train(FIXED, two_ranks, range(2), None, to),
        "pp2": lambda to: run(FIXED, load_and_save, staged, made("tp2"), to),
        "tp2.pt": lambda to: run(STOCK, store_plain_tensors, made("tp2"), to),
    }

    @functools.cache
    def made(name):
        recipes[name](folder / name)
        return folder / name

    def answer(name):
        if name in recipes:
            return str(made(name))
        return {"resumes": repaired_and_resumed(name), "copy": str(folder / name)}

    serve(answer)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
