"""Saves and loads as training frameworks do, and tells what the guard said of each resume."""

import dataclasses
import functools
import gc
import json
import os
import random
from unittest import mock

import numpy
import torch
import torch.distributed as dist
from guard_jobs import GATED, PLAIN, ROOT, flip, new_job, said, slots_of
from serving import serve

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher
from megatron_ckpt_fix.selftest.scenarios import GATHERED

GATED_ALONE = dataclasses.replace(GATED, tp=1)
HEAD = "output_layer.weight"


def trained(scenario, seed, steps=2):
    job = new_job(scenario, seed)
    for step in range(1, steps + 1):
        job.train_step(step)
    return job


def fresh(scenario=PLAIN):
    """Beside the jobs that this process already has."""
    from megatron.core import parallel_state

    with mock.patch.object(parallel_state, "initialize_model_parallel"):
        return new_job(scenario, 2)


def state_of(job, keys, is_loading, without=""):
    from megatron_ckpt_fix.selftest import saving

    metadata = saving._content_metadata(job.scenario)
    state = saving._sharded_state(job, metadata, is_loading, "optimizer" in keys)
    state["model"].pop(without, None)
    return {key: state[key] for key in keys.split()}


def put(job, name, keys="model optimizer scheduler random", without=""):
    from megatron.core import dist_checkpointing

    (ROOT / name).mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state_of(job, keys, False, without), str(ROOT / name))


def get(job, name, keys="model optimizer scheduler random", without="", **options):
    from megatron.core import dist_checkpointing

    template = state_of(job, keys, True, without)
    state = dist_checkpointing.load(template, str(ROOT / name), **options)
    if "model" in state:
        job.gpt.load_state_dict(state["model"], strict=False)
    for key in ("optimizer", "scheduler"):
        if key in keys:
            getattr(job, key).load_state_dict(state[key])
    if "random" in state:
        restore_streams(state["random"])


def restore_streams(streams):
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    torch.set_rng_state(streams["host"]), torch.cuda.set_rng_state(streams["device"])
    if "tracker" in streams:
        get_cuda_rng_tracker().set_states(streams["tracker"])
    random.setstate(streams["py"]), numpy.random.set_state(streams["np"])


def weights(job):
    return {name: param.detach().clone() for name, param in job.gpt.named_parameters()}


def swap_in(job, values):
    for name, param in job.gpt.named_parameters():
        param.data.copy_(values[name])


def run_model(job):
    text = torch.ones(1, 16, dtype=torch.long)
    job.model(text, torch.arange(16)[None], torch.ones(1, 1, 16, 16).triu(1).bool())


def first_moment(job):
    return slots_of(job.optimizer.chained_optimizers[0])[0].state["exp_avg"]


def save_all():
    from megatron_ckpt_fix.selftest import saving

    actor = trained(PLAIN, 1)
    put(actor, "actor")
    for part in ("model", "optimizer scheduler", "random"):
        put(actor, part.split()[0], part)
    put(actor, "model-and-random", "model random")
    put(actor, "headless", without=HEAD)
    torch.save((weights(actor), saving._random_state()), ROOT / "own.pt")
    actor.train_step(3)
    put(actor, "reference", "model")
    critic = fresh(GATED_ALONE)
    critic.train_step(1)
    put(critic, "critic")
    put(critic, "critic-model", "model")
    put(critic, "critic-optimizer", "optimizer scheduler")
    put(fresh(), "converted", "model")
    (ROOT / "converted" / "ckpt_guard.json").unlink()


def in_three_folders(job, order=("model", "optimizer scheduler", "random")):
    for part in order:
        get(job, part.split()[0], part)


def streams_first(job):
    in_three_folders(job, ("random", "optimizer scheduler", "model"))


def streams_lost(job):
    in_three_folders(job)
    torch.rand(1)


def streams_lost_beside_weights(job):
    get(job, "model-and-random", "model random")
    get(job, "optimizer", "optimizer scheduler")
    torch.rand(1)


def tracker_never_saved(job):
    from megatron.core import dist_checkpointing

    job.train_step(1)
    state = state_of(job, "model optimizer scheduler random", False)
    del state["random"].data["tracker"]
    (ROOT / "no-tracker").mkdir()
    dist_checkpointing.save(state, str(ROOT / "no-tracker"))
    job.train_step(2)
    get(job, "no-tracker")


def in_own_files(job):
    values, streams = torch.load(ROOT / "own.pt", weights_only=False)
    swap_in(job, values), restore_streams(streams)
    get(job, "optimizer", "optimizer scheduler")


def own_weights_lost(job):
    in_own_files(job)
    flip(job.gpt.output_layer.weight)


def moment_lost(job):
    in_own_files(job)
    flip(first_moment(job))


def reference_first(job, swaps_back=True, mode=torch.no_grad):
    get(job, "actor")
    own = weights(job)
    get(job, "reference", "model")
    get(job, "converted", "model")
    job.gpt.eval()
    with mode():
        run_model(job)
    job.gpt.train()
    if swaps_back:
        swap_in(job, own)


def moment_lost_before_a_reference(job):
    reference_first(job)
    flip(first_moment(job))


def freed_in_between(job):
    get(job, "actor")
    with torch.no_grad():
        run_model(job)
    storage = job.gpt.output_layer.weight.untyped_storage()
    kept = storage.clone()
    storage.resize_(0)
    job.optimizer.zero_grad()
    storage.resize_(kept.nbytes()).copy_(kept)


def start_from(job, first, *others):
    get(job, first, "model")
    job.optimizer.reload_model_params()
    own = weights(job)
    for name in others:
        get(job, name, "model")
    swap_in(job, own)


def teacher_alone(job):
    """The model got its own weights in some other way, such as from Hugging Face."""
    own = weights(job)
    get(job, "reference", "model")
    swap_in(job, own)


def start_from_nothing_loaded(job):
    start_from(job, "model", "reference")
    flip(job.gpt.output_layer.weight)
    job.optimizer.reload_model_params()


def head_lacking(job):
    get(job, "headless", strict="log_unexpected")


def object_lacking(job):
    """Its placeholder is the same as that of one that is there."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    template = state_of(job, "model", True)
    template |= {key: ShardedObject(key, None, (1,), (0,)) for key in ("random", "loader")}
    dist_checkpointing.load(template, str(ROOT / "actor"), strict="log_unexpected")
    job.optimizer.reload_model_params()


def head_from_elsewhere(job):
    head_lacking(job)
    get(job, "model", "model")


def key_lacking_on_a_fork(job):
    """Its planner lets a load be partial, so the tensor comes back as if it had been loaded."""
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    put(job, "no-norm", "model", without="decoder.final_layernorm.weight")
    always = property(lambda planner: True, lambda planner, value: None)
    with (
        mock.patch.object(strategy.MCoreLoadPlanner, "_validate_global_shapes"),
        mock.patch.object(strategy.MCoreLoadPlanner, "allow_partial_load", always, create=True),
    ):
        get(job, "no-norm", "model")
    job.optimizer.reload_model_params()


def without_scheduler(job, **schedule):
    get(job, "actor", "model optimizer random")
    vars(job.scheduler).update(num_steps=0, **schedule)


def flat_schedule(job):
    flat = {"lr_warmup_steps": 0, "lr_decay_style": "constant", "end_wd": job.scheduler.start_wd}
    with mock.patch.multiple(job.scheduler, **flat):
        put(job, "flat")
    get(job, "flat", "model optimizer random")
    job.undo = functools.partial(vars(job.scheduler).update, vars(job.scheduler).copy())
    vars(job.scheduler).update(num_steps=0, **flat)


HABITS = {
    "three folders": in_three_folders,
    "streams first": streams_first,
    "streams lost": streams_lost,
    "streams lost beside weights": streams_lost_beside_weights,
    "tracker never saved": tracker_never_saved,
    "own files": in_own_files,
    "own weights lost": own_weights_lost,
    "moment lost": moment_lost,
    "reference first": reference_first,
    "reference with gradients": functools.partial(reference_first, mode=torch.enable_grad),
    "reference left in": functools.partial(reference_first, swaps_back=False),
    "moment lost before a reference": moment_lost_before_a_reference,
    "freed in between": freed_in_between,
    "ordinary start": lambda job: start_from(job, "converted", "reference"),
    "start with a reference": lambda job: start_from(job, "model", "converted", "reference"),
    "teacher alone": teacher_alone,
    "start from nothing loaded": start_from_nothing_loaded,
    "head lacking": head_lacking,
    "object lacking": object_lacking,
    "head from elsewhere": head_from_elsewhere,
    "key lacking on a fork": key_lacking_on_a_fork,
    "no scheduler": without_scheduler,
    "flat schedule": flat_schedule,
}


def heard():
    lines = [line.replace(f"{ROOT}{os.sep}", "") for line in said]
    said.clear()
    return lines


def habits():
    job, seen = new_job(PLAIN, 2), {}
    for name, habit in HABITS.items():
        habit(job)
        job.train_step(3)
        seen[name] = heard()
        vars(job).pop("undo", lambda: None)()
    return seen


def several_models():
    from megatron.core import dist_checkpointing

    from megatron_ckpt_fix.selftest.model import build_model

    actor, critic, seen = new_job(PLAIN, 2), fresh(GATED_ALONE), {}
    get(critic, "critic-model", "model")
    get(critic, "critic-optimizer", "optimizer scheduler")
    get(actor, "actor")
    critic.train_step(2), actor.train_step(3)
    seen["actor and critic"] = heard()

    frozen, _ = build_model(GATED_ALONE)
    dist_checkpointing.load({"model": frozen.sharded_state_dict()}, str(ROOT / "critic"))
    seen["no optimizer"] = heard()
    template = frozen.sharded_state_dict()
    for factory in (each for each in template.values() if hasattr(each, "merge_fn")):
        factory.merge_fn = lambda parts: torch.cat(parts[::-1])
    dist_checkpointing.load({"model": template}, str(ROOT / "critic"))
    seen["no optimizer, halves swapped"] = heard()

    get(actor, "actor")
    with torch.no_grad():
        run_model(actor)
    del actor
    gc.collect()
    seen["never trained"] = heard()
    return seen


def policies():
    job, seen = new_job(PLAIN, 2), {}
    for name, kinds, habit in (
        ("other kinds", "data,settings", moment_lost),
        ("its kind", "layout,state", moment_lost),
        ("ordinary start", "all", HABITS["ordinary start"]),
        ("no fingerprints", "1", without_fingerprints),
        ("fingerprints wanted", "unverified", without_fingerprints),
    ):
        report = ROOT / f"{name}.jsonl"
        os.environ.update(MEGATRON_CKPT_FIX_STRICT=kinds, MEGATRON_CKPT_FIX_REPORT=str(report))
        try:
            habit(job), job.train_step(3)
            error = ""
        except CheckpointFixError as refusal:
            error = str(refusal)
        events = map(json.loads, report.read_text().splitlines())
        seen[name] = error, [event for event in events if event["event"] == "verdict"]
    return seen


def without_fingerprints(job):
    put(job, "bare")
    (ROOT / "bare" / "ckpt_guard.json").unlink()
    get(job, "bare")


def save_apart():
    job = trained(GATED, 1)
    put(job, "tp2-model", "model"), put(job, "tp2-optimizer", "optimizer scheduler")


def resume_apart():
    job = new_job(dataclasses.replace(GATED, tp=1, dp=2, bucket_size=None), 2)
    get(job, "tp2-model", "model"), get(job, "tp2-optimizer", "optimizer scheduler")
    job.train_step(3)
    return heard()


def frozen_stages(resuming):
    """An actor and a critic, whose optimizers both train nothing on the first rank."""
    from megatron.core import distributed
    from megatron.core.optimizer import DistributedOptimizer
    from megatron.core.pipeline_parallel import schedules

    wrap, backward = distributed.DistributedDataParallel.__init__, schedules.backward_step

    def wrap_frozen(wrapper, config, ddp_config, module, *args, **kwargs):
        module.requires_grad_(dist.get_rank() > 0)
        wrap(wrapper, config, ddp_config, module, *args, **kwargs)

    distributed.DistributedDataParallel.__init__ = wrap_frozen
    schedules.backward_step = backward if dist.get_rank() else lambda *args, **kwargs: [None]
    stages = dataclasses.replace(PLAIN, pp=2)
    if not hasattr(DistributedOptimizer, "sharded_param_state_dp_reshardable"):
        # The format that would stand in cannot hold the state of only some layers.
        stages = dataclasses.replace(stages, format=GATHERED)
    jobs = {"pp-actor": new_job(stages, 1), "pp-critic": fresh(stages)}
    for name, job in jobs.items() if resuming else ():
        get(job, name)
    for job in jobs.values():
        job.train_step(1)
    for name, job in () if resuming else jobs.items():
        put(job, name)
    return heard()


def answer(name):
    if name == "frozen_stages":
        runs = (functools.partial(frozen_stages, resuming) for resuming in (False, True))
        return [launcher.run(work, 2, "", name) for work in runs][1][0]
    save, work, ranks = (save_all, globals()[name], 1)
    if name == "resume_apart":
        save, ranks = save_apart, 2
    if save not in done:
        launcher.run(save, ranks, "", save.__name__)
        done.add(save)
    return launcher.run(work, ranks, "", name)[0]


if __name__ == "__main__":
    machine.prepare("fused", False)
    launcher, done = Launcher("fused", False, ROOT, fork=True), set()
    serve(answer)
