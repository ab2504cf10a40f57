"""Saves and resumes real jobs, tampers with them, and tells what the guard said of each."""

import cProfile
import dataclasses
import functools
import logging
import os
import pstats
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy
import torch
import torch.distributed as dist
from serving import serve

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.parity.hooks import Tracing
from megatron_ckpt_fix.runtime.optimizer_view import slots_of
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher
from megatron_ckpt_fix.selftest.scenarios import FULLY, Scenario, Shape

ROOT = Path(sys.argv[1])
MAIN = Scenario("", "fused", dp=2, precision="fp16", offload=0.5, precision_aware=True)
GATED = Scenario("", "fused", FULLY, Shape(qwen=True), tp=2, bucket_size=1000)
PLAIN = Scenario("", "fused")
LAYOUTS = {
    "dp2-to-dp3": ("main", dataclasses.replace(MAIN, dp=3)),
    "tp2-to-dp2": ("gated", dataclasses.replace(GATED, tp=1, dp=2, bucket_size=None)),
    "tp2-to-pp2": ("gated", dataclasses.replace(GATED, tp=1, pp=2)),
}
said = []


def new_job(scenario, seed):
    """With a buffer, and with Python's and numpy's random state in its checkpoints."""
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    handler = logging.Handler()
    handler.emit = lambda record: said.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("megatron_ckpt_fix").handlers = [handler]
    job = Job(scenario, seed)
    if scenario.offload:
        job.gpt.decoder.final_layernorm.register_buffer("mean", torch.rand(4))
    random.seed(seed), numpy.random.seed(seed)
    own = saving._random_state
    saving._random_state = lambda: own() | {"py": random.getstate(), "np": numpy.random.get_state()}
    return job


def save(scenario, name, steps=2, seed=1):
    from megatron_ckpt_fix.selftest import saving

    job = new_job(scenario, seed)
    for step in range(1, steps + 1):
        job.train_step(step)
    saving.save(job, ROOT / name)


def load(job, name, **options):
    from megatron.core import dist_checkpointing

    from megatron_ckpt_fix.selftest import saving

    def load_and_restore(*args):
        state = real(*args)
        if "random" in state:
            random.setstate(state["random"]["py"]), numpy.random.set_state(state["random"]["np"])
        return state

    real = dist_checkpointing.load
    with mock.patch.object(dist_checkpointing, "load", load_and_restore):
        saving.load(job, ROOT / name, **options)


def resumed(job, name, alter=lambda job: None, **options):
    """What the guard says of a resume in which the last rank alone is altered."""
    said.clear()
    load(job, name, **options)
    if dist.get_rank() == dist.get_world_size() - 1:
        with torch.no_grad():
            alter(job)
    job.train_step(3)
    return "\n".join(said)


def flip(tensor):
    tensor.data.view(-1).view(torch.uint8)[-tensor.element_size()] ^= 1


def slot(job, on_host):
    slots = slots_of(job.optimizer.chained_optimizers[0])
    return next(s for s in slots if isinstance(s.optimizer, torch.optim.AdamW) == on_host)


def add(holder, key):
    holder[key] += 1


def advance_on_host(job):
    state = slot(job, True).state
    job.undo = functools.partial(state["step"].sub_, 1)  # A load's template needs even steps.
    add(state, "step")


def advance_on_device(job):
    found = slot(job, False)
    add(found.group if "step" in found.group else found.inner_group, "step")


def draw_from_tracker(job):
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    with get_cuda_rng_tracker().fork():
        torch.rand(1, device="cuda")


def share_a_step(job):
    optimizer = slot(job, True).optimizer
    first, *others = optimizer.state.values()
    others[0]["step"] = first["step"]


def replace_a_parameter(job):
    table = job.gpt.embedding.position_embeddings
    job.undo = functools.partial(setattr, table, "weight", table.weight)
    table.weight = torch.nn.Parameter(table.weight.clone(), requires_grad=False)


def lose_a_setting(job):
    group = slot(job, True).group
    job.undo = functools.partial(group.update, wd_mult=group.pop("wd_mult"))


ALTERATIONS = {
    "nothing": lambda job: None,
    "weight": lambda job: flip(job.gpt.decoder.layers[1].mlp.linear_fc1.weight),
    "buffer": lambda job: flip(job.gpt.decoder.final_layernorm.mean),
    "device master": lambda job: flip(slot(job, False).updated),
    "host master": lambda job: flip(slot(job, True).updated),
    "first moment": lambda job: flip(slot(job, False).state["exp_avg"]),
    "second moment": lambda job: flip(slot(job, True).state["exp_avg_sq"]),
    "device step": advance_on_device,
    "host step": advance_on_host,
    "rate": lambda job: slot(job, True).group.update(lr=slot(job, True).group["lr"] * (1 + 2**-52)),
    "setting": lambda job: slot(job, True).group.update(eps=2e-8),
    "scheduler": lambda job: add(vars(job.scheduler), "num_steps"),
    "loss scale": lambda job: flip(job.optimizer.get_loss_scale()),
    "growth count": lambda job: add(
        vars(job.optimizer.chained_optimizers[0].grad_scaler), "_growth_tracker"
    ),
    "python": lambda job: random.random(),
    "numpy": lambda job: numpy.random.rand(),
    "torch": lambda job: torch.rand(1),
    "device": lambda job: torch.rand(1, device="cuda"),
    "tracker": draw_from_tracker,
    "shared step": share_a_step,
    "replaced parameter": replace_a_parameter,
    "lost setting": lose_a_setting,
}


def alterations():
    job, seen = new_job(MAIN, 2), {}
    os.environ["MEGATRON_CKPT_FIX_STRICT"] = "1"  # So that no altered update is ever made.
    for name, alter in ALTERATIONS.items():
        try:
            seen[name] = resumed(job, "main", alter)
        except CheckpointFixError as error:
            seen[name] = f"raised {error}"
        vars(job).pop("undo", lambda: None)()
    return seen


def on_layout(source, scenario):
    job = new_job(scenario, 2)
    return {
        "plain": resumed(job, source, random=False),
        "altered": resumed(
            job,
            source,
            lambda job: flip(slots_of(job.optimizer.chained_optimizers[0])[0].state["exp_avg"]),
            random=False,
        ),
    }


def without_validation():
    from megatron.core import dist_checkpointing

    job = new_job(MAIN, 2)
    load(job, "main")
    flip(job.gpt.decoder.final_layernorm.mean)  # As a load of another checkpoint would.
    if dist.get_rank() == 0:
        with mock.patch("torch.distributed.checkpoint.load_state_dict", _alone, create=True):
            template = {"model": job.gpt.sharded_state_dict()}
            dist_checkpointing.load(template, str(ROOT / "main"), validate_access_integrity=False)
    job.train_step(1)
    return "\n".join(said)


def without_a_call():
    """As with Megatron's combined 1F1B schedule, whose step updates a router's bias."""
    job = new_job(MAIN, 2)
    load(job, "main")
    job.gpt._forward_pre_hooks.clear()
    job.gpt.decoder.final_layernorm.mean += 1
    job.train_step(3)
    return "\n".join(said)


def _alone(*args, **kwargs):
    from torch.distributed.checkpoint.state_dict_loader import load_state_dict

    return load_state_dict(*args, **kwargs | {"no_dist": True})


def copy(name, other="plain", pattern="*"):
    """Of the plain checkpoint, with some files of another."""
    shutil.copytree(ROOT / "plain", ROOT / name)
    for file in (ROOT / other).glob(pattern):
        shutil.copy(file, ROOT / name)
    return ROOT / name


def intents():
    from megatron.core import dist_checkpointing

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.model import build_model

    job, seen = new_job(PLAIN, 2), {}
    seen["no RNG"] = resumed(job, "plain", random=False)
    seen["by stock"] = resumed(job, "stock")
    copy("overwritten", "stock")
    seen["overwritten by stock"] = resumed(job, "overwritten")
    (copy("damaged") / "ckpt_guard.json").write_text("{")
    seen["damaged"] = resumed(job, "damaged")
    load(job, "stock")
    seen["second load"] = resumed(job, "plain")
    job.scheduler.num_steps, job.scheduler.max_lr = 2, 0.5  # A new rate, at the saved count.
    with mock.patch.object(job, "scheduler", mock.Mock(state_dict=dict)):  # Leaves it out.
        seen["no scheduler"] = resumed(
            job, "plain", lambda job: job.optimizer.param_groups[0].update(lr=0.5)
        )
    job.scheduler.max_lr = 1e-2

    job.scenario = dataclasses.replace(PLAIN, weights_only=True)
    seen["weights only"] = resumed(job, "plain", random=False)
    with mock.patch.object(job.optimizer, "reload_model_params"):
        seen["stale masters"] = resumed(job, "plain", random=False)
    job.scenario = PLAIN

    said.clear()
    untrained, _ = build_model(PLAIN)
    dist_checkpointing.load({"model": untrained.sharded_state_dict()}, str(ROOT / "plain"))
    seen["inference"] = "\n".join(said)

    said.clear()
    with mock.patch(
        "megatron_ckpt_fix.runtime.optimizer_view.scaler_of", side_effect=KeyError("fork")
    ):
        saving.save(job, ROOT / "unreadable")
    seen["unreadable at save"] = "\n".join(said)
    seen["unreadable at load"] = resumed(job, "unreadable")
    return seen


def frames():
    def ours(step):
        with cProfile.Profile() as profile:
            job.train_step(step)
        files = {file for file, _, _ in pstats.Stats(profile).stats}
        marks = (f"megatron_ckpt_fix{os.sep}", "patched in memory")
        return sorted(f for f in files if any(m in f for m in marks) and "selftest" not in f)

    from megatron_ckpt_fix.selftest import saving

    job = new_job(dataclasses.replace(MAIN, dp=1), 1)
    job.train_step(1)
    saving.save(job, ROOT / "frames")
    after_save = ours(3)
    saving.load(job, ROOT / "frames")
    return {"after a save": after_save, "first": ours(3), "second": ours(4)}


def spoiled_files():
    """With the fixes off that would refuse these."""
    job, seen = new_job(PLAIN, 2), {}
    copy("foreign", "later", "*.distcp")
    seen["foreign"] = resumed(job, "foreign")
    weight = job.gpt.output_layer.weight
    load(job, "plain")
    start = bytes(weight.detach().view(torch.uint8).view(-1)[:32].tolist())
    for shard in copy("flipped").glob("*.distcp"):
        shard.write_bytes(shard.read_bytes().replace(start, bytes([start[0] ^ 1]) + start[1:]))
    seen["flipped"] = resumed(job, "flipped")
    from megatron.core import dist_checkpointing

    older = dist_checkpointing.load_common_state_dict(str(ROOT / "later"))
    torch.save(older, copy("leftover") / "common.pt")
    seen["leftover"] = resumed(job, "leftover")
    return seen


def traced(name, source, steps, forget=False):
    """A hand-written loop, which tells the trace no position."""
    from megatron_ckpt_fix.selftest import saving

    Tracing(ROOT / name)
    job = new_job(PLAIN, 2 if source else 1)
    if source:
        load(job, source)
    if forget:  # Nothing is left that would show the position, but the checkpoint.
        job.train_step = lambda step, real=job.train_step: real(step + 100)
        for each in slots_of(job.optimizer.chained_optimizers[0]):
            each.param.data.zero_(), each.updated.data.zero_()
    for step in steps:
        job.train_step(step)
        if step == 2:
            saving.save(job, ROOT / f"{name}-saved")


def run(work, *arguments, ranks=1, disable=""):
    return launcher.run(functools.partial(work, *arguments), ranks, disable, work.__name__)


def saved(*names):
    """Makes those of the checkpoints that no earlier job has made."""
    for name in (name for name in names if not (ROOT / name).exists()):
        scenario, steps = SAVES[name]
        disable = "all" if name == "stock" else ""
        run(save, scenario, name, steps, ranks=scenario.ranks, disable=disable)


def answer(job):
    if job in LAYOUTS:
        source, scenario = LAYOUTS[job]
        saved(source)
        return run(on_layout, source, scenario, ranks=scenario.ranks)[0]
    if job in ("resumed", "forgetful"):
        if not (ROOT / "straight").exists():
            run(traced, "straight", None, range(1, 6))
        run(traced, job, "straight-saved", range(3, 6), job == "forgetful")
        return [str(ROOT / "straight"), str(ROOT / job)]
    work, ranks, checkpoints = JOBS[job]
    saved(*checkpoints)
    results = run(work, ranks=ranks, disable=UNCHECKED if job == "spoiled" else "")
    return results if job == "alterations" else results[0]


SAVES = {
    "main": (MAIN, 2),
    "gated": (GATED, 2),
    "plain": (PLAIN, 2),
    "later": (PLAIN, 3),
    "stock": (PLAIN, 3),
}
UNCHECKED = "checkpoint-read-unchecked,foreign-shard-unnoticed,leftover-common-pt-wins"
# Each job's function, its number of ranks, and the checkpoints that it reads.
JOBS = {
    "alterations": (alterations, 2, ["main"]),
    "intents": (intents, 1, ["plain", "stock"]),
    "frames": (frames, 1, []),
    "spoiled": (spoiled_files, 1, ["plain", "later"]),
    "uncalled": (without_a_call, 2, ["main"]),
    "alone": (without_validation, 2, ["main"]),
}

if __name__ == "__main__":
    machine.prepare("fused", False)
    launcher = Launcher("fused", False, ROOT, fork=True)
    serve(answer)
