"""Runs jobs without Megatron in forked ranks, and takes snapshots of them."""

import copy
import dataclasses
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from megatron_ckpt_fix import CheckpointFixError, pytorch
from megatron_ckpt_fix.selftest.launch import Launcher
from megatron_ckpt_fix.selftest.plain_job import Job
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import PYTORCH

LAYOUTS = ["sharded", "full"]
HAS_MUON = hasattr(torch.optim, "Muon")
said = []  # What this rank has logged.


def on_ranks(ranks, work, disable="", timeout=60):
    """Each rank's result. An assertion that fails there fails the test."""

    def logged():
        torch.set_num_threads(1)
        handler = logging.Handler()
        handler.emit = lambda record: said.append(f"{record.levelname} {record.getMessage()}")
        logging.getLogger("megatron_ckpt_fix").handlers = [handler]
        return work()

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ENVIRONMENT):
        try:
            return Launcher("torch", False, Path(folder), True, timeout).run(
                logged, ranks, disable, "job"
            )
        finally:
            for log in Path(folder).glob("*/*.log"):
                print(log.read_text())


def new_job(wrapper="", seed=2, model=None, steps=0, **options):
    job = Job(
        dataclasses.replace(PYTORCH["torch-plain"], wrapper=wrapper, **options), seed, model=model
    )
    for step in range(1, steps + 1):
        job.train_step(step)
    return job


def save(folder, wrapper="", layout=None, model=None, **options):
    """Gives the state after two steps."""
    job = new_job(wrapper, seed=1, model=model, steps=2)
    pytorch.save(folder, **job.parts | options, layout=layout)
    return snapshot(job)


def snapshot(job):
    """Whole tensors as lists, read from the live objects."""
    found = {}
    for key, param in job.model.named_parameters():
        name = key.removeprefix("_orig_mod.").removeprefix("module.")
        found[name] = whole(param)
        for optimizer in job.optimizers:
            for kind, value in optimizer.state.get(param, {}).items():
                found[f"{name} {kind}"] = whole(value)
    found["rates"] = [group["lr"] for each in job.optimizers for group in each.param_groups]
    found["schedulers"] = copy.deepcopy([each.state_dict() for each in job.schedulers])
    return found


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()


def refused(words, job, path, **options):
    """The load raises on this rank, and has changed nothing."""
    before = snapshot(job), torch.get_rng_state().tolist(), job.batches.state_dict()
    with pytest.raises(CheckpointFixError, match=words):
        pytorch.load(path, **job.parts | options)
    assert before == (snapshot(job), torch.get_rng_state().tolist(), job.batches.state_dict())


def warnings():
    return [line for line in said if line.startswith("WARNING")]


def is_verified():
    """On rank 0, the only one that logs."""
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    return not is_first or (
        " verified: " in said[-1] and "not verified" not in said[-1] and not warnings()
    )
