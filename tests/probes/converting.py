"""Saves one state in two formats, and resumes from a checkpoint on any layout."""

import dataclasses
import functools
import logging
import sys
from pathlib import Path

from digests import fingerprint
from serving import serve

from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed
from megatron_ckpt_fix.selftest.scenarios import FULLY, Scenario, Shape


def save(scenario, folder):
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, seed=1)
    for step in (1, 2):
        job.train_step(step)
    saving.save(job, folder / "saved")
    job.scenario = dataclasses.replace(scenario, format=FULLY)
    saving.save(job, folder / "real")


def resume(scenario, folder):
    """The state after each further step, and what the fixes said."""
    import torch

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)
    job = Job(scenario, seed=2)
    if scenario.weights_only:
        job.scheduler.load_state_dict = lambda state: None
    read = _with_scheduler if scenario.weights_only else None
    saving.load(job, folder, random=False, read=read)
    model = torch.nn.ModuleList(job.chunks)
    return {
        "steps": [fingerprint(model, job.optimizer, job.train_step(step)) for step in (3, 4)],
        "said": said,
    }


def _with_scheduler(template, folder):
    from megatron.core import dist_checkpointing

    return {"scheduler": None} | dist_checkpointing.load(template, folder)


def run(job):
    action, path, options, disable = job
    shape = Shape(**options.pop("shape", {}))
    scenario, folder = Scenario(action, adam, shape=shape, **options), Path(path)
    folder.mkdir(exist_ok=True)
    work = functools.partial({"save": save, "resume": resume}[action], scenario, folder)
    try:
        return launcher.run(work, scenario.ranks, disable, action)
    except RankFailed as error:
        return str(error)


if __name__ == "__main__":
    adam = sys.argv[2]
    machine.prepare(adam, False)
    launcher = Launcher(adam, False, Path(sys.argv[1]), fork=True)
    serve(run)
