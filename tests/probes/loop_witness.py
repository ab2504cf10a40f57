"""Kills a launch of the requeue campaign, and keeps a diary of it that outlives the kill."""

import itertools
import json
import logging
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import file_operations
import torch.distributed as dist

TRACKER = "latest_checkpointed_iteration.txt"


class Witness:
    """Made before the ranks are forked, so that they and their writers share its counts.

    `kill` is a moment and a number: that file operation after the `start`, the first `step` or the
    first `commit` of a save. In any case the launch dies after `steps` steps, or before `not_step`.
    """

    def __init__(self, folder, diary, kill=(None, 0), steps=None, not_step=None, is_async=False):
        self._folder, self._diary, self._is_async = folder, diary, is_async
        (self._since, self._when), self._steps, self._not_step = kill, steps, not_step
        self._count = multiprocessing.Value("i", 0)  # Its lock keeps a kill out of an entry.
        self._is_counting = multiprocessing.RawValue("b", self._since == "start")
        self._ranks = multiprocessing.RawArray("i", 8)
        self._iteration = 0

    def watch(self, loop, states):
        self._rank = dist.get_rank()
        self._ranks[self._rank] = os.getpid()
        dist.barrier()
        file_operations.before_each(self._folder, self._operation)
        self._watch_steps(loop, states)
        self._watch_loads()
        self._watch_files()
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self._note("warning", record.getMessage())
        logging.getLogger("megatron_ckpt_fix").addHandler(handler)
        if self._is_async:
            _end_saves_late()

    def _watch_steps(self, loop, states):
        train_step = loop.train_step

        def step(*args, **kwargs):
            if not states:
                self._note("training", None)
                dist.barrier()
                self._is_counting.value = self._since == "step"
            if len(states) == self._steps or self._iteration + 1 == self._not_step:
                dist.barrier()
                self._kill("between steps")
            result = train_step(*args, **kwargs)
            self._iteration += 1
            self._note("step", [self._iteration, states[-1]])
            return result

        loop.train_step = step

    def _watch_loads(self):
        from megatron.core import dist_checkpointing

        load = dist_checkpointing.load

        def noted_load(state, folder, *args, **kwargs):
            loaded = load(state, folder, *args, **kwargs)
            self._iteration = int(str(folder)[-7:])
            self._note("loaded", str(folder))
            return loaded

        dist_checkpointing.load = noted_load

    def _watch_files(self):
        def noted(rename):
            def noted_rename(source, target, **kwargs):
                with self._count.get_lock():
                    rename(source, target, **kwargs)
                    self._renamed(Path(target))

            return noted_rename

        def noted_rmtree(folder, *args, **kwargs):
            self._note("removing", str(folder))
            rmtree(folder, *args, **kwargs)

        rmtree, shutil.rmtree = shutil.rmtree, noted_rmtree
        os.rename, os.replace = noted(os.rename), noted(os.replace)

    def _renamed(self, file):
        if file.name == "metadata.json" and file.parent.name.startswith("iter_"):
            self._note("committed", str(file.parent))
            self._is_counting.value |= self._since == "commit"
        elif file.name == TRACKER:
            self._note("tracked", str(file.with_name(f"iter_{int(file.read_text()):07}")))

    def _operation(self):
        with self._count.get_lock():
            self._count.value += self._is_counting.value
            if self._is_counting.value and self._count.value == self._when:
                self._kill("in a recovery" if self._since == "start" else "in a save")

    def _note(self, what, detail):
        with self._count.get_lock(), open(self._diary, "a") as diary:
            diary.write(json.dumps([self._rank, what, detail]) + "\n")

    def _kill(self, where):
        """Each rank leads a process group, which holds its writers."""
        with self._count.get_lock():
            self._note("killed", where)
            for group in sorted(filter(None, self._ranks), key=lambda each: each == os.getpgrp()):
                os.killpg(group, signal.SIGKILL)


def _end_saves_late():
    """At every third chance, whatever the machine's speed, so that some saves overlap."""
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

    finalize, chances = AsyncCallsQueue.maybe_finalize_async_calls, itertools.cycle([0, 0, 1])

    def finalize_late(self, blocking=False, *args, **kwargs):
        return finalize(self, True, *args, **kwargs) if blocking or next(chances) else []

    start = AsyncCallsQueue.__init__  # The loops insist on a worker that needs a GPU.
    AsyncCallsQueue.__init__ = lambda self, persistent=False: start(self)
    AsyncCallsQueue.warmup_persistent_caller = lambda *args, **kwargs: None
    AsyncCallsQueue.maybe_finalize_async_calls = finalize_late
