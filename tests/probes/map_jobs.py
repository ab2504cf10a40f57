"""Saves real jobs, and loads them on other layouts, for tests/offline/test_real_maps.py.

A job is given by the fields of its scenario, and a saver or a loader by the fixes that it disables.
"""

import dataclasses
import functools
import sys
import tempfile
from pathlib import Path

from serving import serve

from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

SAVED_AFTER = (0, 1, 4)


def save(job, folder, habit):
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies import fully_parallel, torch

    from megatron_ckpt_fix.selftest import saving

    options = {}
    if habit == "fully parallel":  # The loops' default: any replica may write a chunk.
        options["sharded_strategy"] = fully_parallel.FullyParallelSaveStrategyWrapper(
            torch.TorchDistSaveShardedStrategy("torch_dist", 1),
            parallel_state.get_data_parallel_group(with_context_parallel=True),
        )
    elif habit == "no entries":
        own = type(job.optimizer).sharded_state_dict
        job.optimizer.sharded_state_dict = lambda _, **rest: own(job.optimizer, {}, **rest)
    saving.save(job, folder, random=False, **options)


def train(scenario, folder, habit):
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, 1)
    for step in range(max(SAVED_AFTER) + 1):
        if step in SAVED_AFTER:
            save(job, folder / str(step), habit)
        job.train_step(step)


def carry(scenario, folder, source, format=""):
    """Saves again what it has loaded, perhaps in another format."""
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, 7, resuming=True)
    saving.load(job, Path(source), random=False)
    job.scenario = dataclasses.replace(scenario, format=format or scenario.format)
    save(job, folder / "again", "")


def main(top):
    machine.prepare("fused", False)
    launcher = Launcher("fused", False, top, fork=True)

    def answer(question):
        action, disable, fields, *arguments = question
        shape = Shape(**fields.get("shape", {}))
        scenario = Scenario(action, "fused", **fields | {"shape": shape})
        folder, function = Path(tempfile.mkdtemp(dir=top)), {"train": train, "carry": carry}[action]
        try:
            work = functools.partial(function, scenario, folder, *arguments)
            launcher.run(work, scenario.ranks, disable, "run")
        except RankFailed as error:
            return {"error": str(error)}
        return {path.name: str(path) for path in folder.iterdir()}

    serve(answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
