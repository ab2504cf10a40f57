"""Runs an example's training loop several times, in new processes, and gives each one's trace."""

import functools
import importlib
import inspect
import logging
import random
import runpy
import sys
from pathlib import Path

import loop_habits
import loop_mishaps
import numpy
import on_cpu
import torch
import torch.distributed as dist
from digests import digest, fingerprint
from loop_witness import Witness
from serving import serve

from megatron_ckpt_fix import status
from megatron_ckpt_fix.parity.hooks import Tracing
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed


def train(module, words, uneven, die_on, habit, trace, witness):
    """Neither loop has a callback in every release, so this watches its `train_step`."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    loop = importlib.import_module(module)
    train_step, steps, losses, records = loop.train_step, [], [], []
    Tracing(trace)

    def draw():
        for _ in range(dist.get_rank()):  # As with sampling, or batches of unequal length.
            random.random(), numpy.random.rand(), torch.rand(1), torch.rand(1, device="cuda")
            with get_cuda_rng_tracker().fork():
                torch.rand(1, device="cuda")

    def watched(*args, **kwargs):
        given = inspect.signature(train_step).bind(*args, **kwargs).arguments
        model, optimizer = torch.nn.ModuleList(given["model"]), given["optimizer"]
        result = train_step(*args, **kwargs)
        if uneven:
            draw()
        streams = random.getstate(), numpy.random.get_state()[1:3], torch.get_rng_state()
        device = torch.cuda.get_rng_state(), *get_cuda_rng_tracker().get_states().values()
        state = fingerprint(model, optimizer, list(result[0].values()))
        state["random streams"] = digest([*streams, *device])
        steps.append(state)
        losses.extend(map(float, result[0].values()))
        return result

    loop.train_step = watched
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)
    dist.destroy_process_group = lambda *args, **kwargs: None  # The launcher needs it to the end.
    if die_on:
        loop_mishaps.die_on_second_write(die_on)
    if habit:
        name, *arguments = habit.split()
        getattr(loop_habits, name)(loop, *arguments)
    if witness:
        witness.watch(loop, steps)
    seen = {} if witness else {"not durable": loop_mishaps.watch_syncs()}
    on_cpu.run_script(words)
    for kind, level in (("warnings", logging.WARNING), ("notes", logging.INFO)):
        seen[kind] = [record.getMessage() for record in records if record.levelno == level]
    return seen | {"steps": steps, "losses": losses, "status": status()}


def answer(job):
    label, run = job
    if "spoil" in run:
        loop_mishaps.spoil(*run["spoil"])
    words = [script, *run["options"]]
    trace = Path(folder, f"trace-{label}")
    quirks = run["uneven"], run["die_on"], run["habit"]
    witness = Witness(**run["witness"]) if "witness" in run else None
    work = functools.partial(train, module, words, *quirks, trace, witness)
    try:
        return launcher.run(work, run["ranks"], run["disable"], label)
    except RankFailed as error:
        return str(error)


if __name__ == "__main__":
    adam, script, module, folder = sys.argv[1:]
    on_cpu.prepare(adam)
    runpy.run_path(script)  # Only its imports, once for all the runs.
    launcher = Launcher(adam, False, Path(folder), fork=True, timeout=300)
    serve(answer)
