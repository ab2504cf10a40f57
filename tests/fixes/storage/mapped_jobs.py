"""Small jobs on several layouts, and what becomes of one that loads another's checkpoint."""

import dataclasses
import hashlib
import logging
import os

import torch
import torch.distributed as dist
from test_saved_folder import new_folder, of_all_ranks

from megatron_ckpt_fix.runtime.disk import layout_map
from megatron_ckpt_fix.runtime.disk.checked_files import CheckedFolder
from megatron_ckpt_fix.runtime.optimizer_view import slots_of
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

BASE = Scenario("", "fused", shape=Shape(qwen=True, kv_heads=2))


def with_the_fixes(case):
    """Stock has no maps, and one of its ranks can wait for ever for another that has failed."""
    return lambda: None if os.environ["MEGATRON_CKPT_FIX_DISABLE"] else case()


def new_job(seed, **options):
    from megatron.core import parallel_state

    from megatron_ckpt_fix.selftest.job import Job

    parallel_state.destroy_model_parallel()
    job = Job(dataclasses.replace(BASE, **options), seed)
    job.train_step(seed)
    return job


def saved(job, folder=None, then=lambda folder: None):
    from megatron_ckpt_fix.selftest import saving

    folder = folder or new_folder()
    saving.save(job, folder)
    if dist.get_rank() == 0:
        then(folder)
    dist.barrier()
    return folder


def digest(job):
    tensors = [*job.gpt.parameters()]
    for optimizer in job.optimizer.chained_optimizers:
        for slot in slots_of(optimizer):
            tensors += [slot.master, slot.state["exp_avg"], slot.state["exp_avg_sq"]]
    bits = [each.detach().reshape(-1).view(torch.uint8) for each in tensors if each is not None]
    return hashlib.sha256(bytes(torch.cat(bits).tolist())).hexdigest()


def attempt(folder, job):
    """On each rank: the error's text, whether the job's state changed, and our lines in the log."""
    from megatron_ckpt_fix.selftest import saving

    lines, error, before = [], "", digest(job)
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)
    try:
        saving.load(job, folder, random=False)
    except BaseException as caught:  # torch's CheckpointException is not an Exception.
        error = str(caught)
    logging.getLogger("megatron_ckpt_fix").removeHandler(handler)
    return of_all_ranks({"error": error, "changed": digest(job) != before, "lines": lines})


def first_map(folder):
    return folder / layout_map.names_in(CheckedFolder(folder))[0]


def require_load(ranks):
    assert [(rank["error"], rank["changed"]) for rank in ranks] == [("", True)] * 2
