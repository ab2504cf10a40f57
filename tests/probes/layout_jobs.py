"""Takes a checkpoint from one layout of a pair to the other and back, and says what went wrong."""

import dataclasses
import functools
import logging
import logging.handlers
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import state_by_name
import torch
from digests import digest, fingerprint
from layout_pairs import pair_of
from serving import serve

from megatron_ckpt_fix.runtime.disk import layout_map
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed
from megatron_ckpt_fix.selftest.scenarios import FULLY

BEFORE, AFTER = (1, 2), (3, 4)  # The steps around the save.
UNTIL_AN_OVERFLOW = range(5, 11)  # Further steps in fp16, whose loss scale doubles with each.
NOT_IN_REFERENCE = "guard,buckets-bound-to-layout"
VERIFIED = re.compile(r"resume verified: .*tensors, steps, learning rate, group settings")
PADDING = re.compile(r"not exact: the vocabulary is padded to [^;]*\[settings\]$")


class Seen(NamedTuple):
    """By one rank."""

    state: list  # At the save, or after the load.
    steps: list
    warnings: list
    notes: list


def begin(pair, scenario, folder):
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, seed=1)
    for step in (*BEFORE, *(UNTIL_AN_OVERFLOW if pair.overflows else ())):
        job.train_step(step)
    save(pair, job, folder / "there")
    job.scenario = dataclasses.replace(scenario, format=FULLY, asynchronous=False)
    saving.save(job, folder / "fully", random=False)
    return state_by_name.of_this_rank(job), train(job, AFTER)


def resume(pair, scenario, seed, source, target=None):
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, seed)
    saving.load(job, source, random=False, read=pair and functools.partial(read, pair))
    state = state_by_name.of_this_rank(job)
    if target:
        save(pair, job, target)
    return state, train(job, AFTER)


def train(job, steps):
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    states = []
    for step in steps:
        model_parallel_cuda_manual_seed(step)  # No rank's random state survives another layout.
        losses = job.train_step(step)
        state = fingerprint(torch.nn.ModuleList(job.chunks), job.optimizer, losses)
        scalers = (part.grad_scaler for part in job.optimizer.chained_optimizers)
        state["loss scalers"] = digest(each.state_dict() for each in scalers if each)
        states.append(state)
    return states


def save(pair, job, folder):
    from megatron.core.dist_checkpointing.strategies import fully_parallel, torch

    from megatron_ckpt_fix.selftest import saving

    strategy = torch.TorchDistSaveShardedStrategy("torch_dist", 1)
    if pair.fully_parallel:
        strategy = fully_parallel.FullyParallelSaveStrategyWrapper(strategy, data_parallel_group())
    saving.save(job, folder, random=False, sharded_strategy=strategy)


def read(pair, template, folder):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import fully_parallel, torch

    strategy = torch.TorchDistLoadShardedStrategy()
    if pair.fully_parallel:
        strategy = fully_parallel.FullyParallelLoadStrategyWrapper(strategy, data_parallel_group())
    loaded = dist_checkpointing.load(template, folder, strategy, strict=pair.strict)
    if not pair.strict.startswith("return"):
        return loaded
    state, missing, unexpected = loaded
    assert not (missing or unexpected), f"missing: {missing}, unexpected: {unexpected}"
    return state


def data_parallel_group():
    from megatron.core import parallel_state

    return parallel_state.get_data_parallel_group(with_context_parallel=True)


def listening(work):
    """To our own lines, and to those of Megatron's `strict="log_..."`."""
    log = logging.handlers.BufferingHandler(capacity=1000)
    megatrons = logging.getLogger("megatron.core.dist_checkpointing.validation")
    # Stock says that at a save, if one stage's optimizer has no buckets.
    megatrons.addFilter(lambda record: "common state dict differs" not in record.getMessage())
    for logger in (logging.getLogger("megatron_ckpt_fix"), megatrons):
        logger.addHandler(log)
    state, steps = work()
    warnings = [each.getMessage() for each in log.buffer if each.levelno >= logging.WARNING]
    notes = [each.getMessage() for each in log.buffer if each.levelno < logging.WARNING]
    return Seen(state, steps, warnings, notes)


def with_a_wrong_map(work):
    """A norm's weight and bias change places, which leaves the map well formed."""
    encode = layout_map.encode
    swap = {"final_layernorm.weight": "final_layernorm.bias"}
    swap |= {new: old for old, new in swap.items()}

    def wrong(run):
        ends = (end for end in swap if run.key.endswith(end))
        return next((run._replace(key=run.key.replace(end, swap[end])) for end in ends), run)

    layout_map.encode = lambda shard: encode(shard._replace(runs=list(map(wrong, shard.runs))))
    return work()


class Trial:
    """`problems` has an entry for each check that has failed."""

    def __init__(self, name, mishap):
        self.pair, self.mishap, self.problems = pair_of(name), mishap, {}
        self.first, self.second = self.pair.scenarios()
        self.rows = min(self.first.padded_vocabulary, self.second.padded_vocabulary)
        self.folder = root / f"{name}-{mishap}"
        self.folder.mkdir()
        self.launcher = Launcher(adam, False, self.folder, fork=True, timeout=300)

    def run(self):
        pair, folder = self.pair, self.folder
        work = functools.partial(begin, pair, self.first, folder)
        if self.mishap == "wrong map":
            work = functools.partial(with_a_wrong_map, work)
        if not (unbroken := self._launch("save", self.first, work)):
            return
        back = folder / "back" if pair.round_trip else None
        work = functools.partial(resume, pair, self.second, 2, folder / "there", back)
        if not (mapped := self._launch("resume", self.second, work)):
            return
        self._check_resume("resume", unbroken, mapped)
        work = functools.partial(resume, None, self.second, 3, folder / "fully")
        if reference := self._launch("reference", self.second, work, NOT_IN_REFERENCE):
            self._check_steps("steps", reference, mapped)
        work = functools.partial(resume, pair, self.first, 4, back)
        if back and (returned := self._launch("round trip", self.first, work)):
            self._check_resume("round trip", unbroken, returned)
            if self.rows == self.first.padded_vocabulary:  # The padding's rows are trained too.
                self._check_steps("round trip's steps", unbroken, returned)

    def _launch(self, label, scenario, work, disable=""):
        disable = "all" if self.mishap == "stock" else disable
        try:
            work = functools.partial(listening, work)
            seen = self.launcher.run(work, scenario.ranks, disable, label)
        except RankFailed as error:
            self._note(label, str(error))
            return None
        warnings = [each for rank in seen for each in rank.warnings if not PADDING.search(each)]
        self._note(f"{label}'s warnings", warnings)
        return seen

    def _check_resume(self, label, saving, loading):
        saved, loaded = (
            state_by_name.assemble(r.state for r in each) for each in (saving, loading)
        )
        self._note(f"{label}'s state", state_by_name.differences(saved, loaded, self.rows))
        is_padded_alike = self.first.padded_vocabulary == self.second.padded_vocabulary
        said = loading[0].notes + loading[0].warnings
        if not any(map((VERIFIED if is_padded_alike else PADDING).search, said)):
            self._note(f"{label}'s verdict", said or "none")

    def _check_steps(self, label, expected, found):
        differing = {
            f"{name} in step {step}"
            for one, other in zip(expected, found, strict=True)
            for step, first, second in zip(AFTER, one.steps, other.steps, strict=True)
            for name in first
            if first[name] != second[name]
        }
        self._note(label, sorted(differing))

    def _note(self, check, problem):
        if problem:
            self.problems[check] = problem


def run(job):
    trial = Trial(*job)
    trial.run()
    if not trial.problems:
        shutil.rmtree(trial.folder)
    return trial.problems


if __name__ == "__main__":
    adam, root = sys.argv[1], Path(sys.argv[2])
    machine.prepare(adam, False)
    serve(run)
