"""What the guard's edits of Megatron-LM and Bridge call. The caller holds on to each result."""

import inspect
from typing import Any

from . import resume
from .loop_progress import LOAD, LOOP, RESUMED, SAVE, Call, Loop, Progress, announce, current
from .same_run import baseline
from .same_run.options import option


def announce_save(options: Any, iteration: object) -> object:
    _forget_other_loop(options)
    return announce(SAVE, Call(options, iteration))


def announce_load(options: Any, optimizer: Any, scheduler: Any) -> object:
    announce(SAVE, None)  # A failed one lives as long as its traceback.
    if optimizer is not None:  # Else it may be a reference model, with options of its own.
        _forget_other_loop(options)
        baseline.take_before_load(options, optimizer, scheduler)
    if optimizer is not None or current(RESUMED) is None:
        announce(RESUMED, options)
    return announce(LOAD, Call(options))


def announce_lm_loop(train: Any, args: Any, counters: Any, batches: Any) -> object:
    """`pretrain` calls it, since a job is free to put a loop of its own in place of `train`."""
    if getattr(inspect.unwrap(train), "__module__", "") != "megatron.training.training":
        baseline.take_before_training(args)
        return announce(LOOP, None)
    first = counters.iteration
    moves = bool(option(args, "finetune") or option(args, "override_ckpt_iteration"))
    skips = bool(option(args, "iterations_to_skip"))

    def progress() -> Progress:
        # Before 0.21.0, `iteration` stays at the one that was loaded.
        now = max(first, getattr(args, "curr_iteration", 0), counters.iteration)
        return Progress(now, counters.consumed_train_samples, moves or (skips and now != first))

    return _announce_loop(Loop(args, progress, progress(), batches))


def announce_bridge_loop(state: Any, batches: Any) -> object:
    first, skips = state.train_state.step, bool(option(state.cfg, "iterations_to_skip"))

    def progress() -> Progress:
        now = state.train_state
        return Progress(now.step, now.consumed_train_samples, skips and now.step != first)

    return _announce_loop(Loop(state.cfg, progress, progress(), batches))


def announce_end_of_training(state_of_bridge: Any = None) -> None:
    """Every rank calls it. A load that still waits for an update will see none."""
    # Bridge's `train` has taken its announcement with it.
    loop: Any = announce_bridge_loop(state_of_bridge, None) if state_of_bridge else current(LOOP)
    if loop:
        loop.trains = False
    resume.conclude_without_training()


def _announce_loop(loop: Loop) -> object:
    for role in (SAVE, LOAD):
        announce(role, None)
    baseline.take_before_training(loop.options)
    return announce(LOOP, loop)


def _forget_other_loop(options: Any) -> None:
    if (loop := current(LOOP)) and loop.options is not options:
        announce(LOOP, None)
