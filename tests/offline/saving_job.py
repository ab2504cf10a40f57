"""Fills a run's folder as a training job would, with tiny checkpoints and a clock of its own."""

import itertools
import os
import time

import states
import torch

from megatron_ckpt_fix.runtime.disk import ancestry
from megatron_ckpt_fix.runtime.paths import TRACKER
from tools.synthetic import write

_clock = itertools.count(int(time.time()) - 10**6, 10)  # Long ago, so that nothing is recent.


def name(iteration):
    return f"iter_{iteration:07}"


def age(folder, moment=None):
    """Makes it the last thing written, though long ago."""
    moment = moment or next(_clock)
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (moment, moment), follow_symlinks=False)


def spoil(folder):
    """So that the quick check sees it."""
    moment = folder.stat().st_mtime
    os.truncate(folder / "__0_0.distcp", 10)
    age(folder, moment)


class Job:
    """With `stock`, it writes no records."""

    def __init__(self, root, resume=None, stock=False):
        self.root, self._stock, self._branch = root, stock, os.urandom(4).hex()
        self._last = None if resume is None else root / name(resume)
        record = self._last and ancestry.read(self._last)
        self._record = record or ancestry.Record({}, unknown_to=resume or -1)

    def save(self, *iterations, home="", track=True, optimizer=True, value=1.0):
        for iteration in iterations:
            folder, moment = self.root / home / name(iteration), next(_clock)
            keys = ["w", *([states.MEAN, states.SQUARE] if optimizer else [])]
            common = states.common([iteration], iteration) if optimizer else {}
            states.seal(write(folder, dict.fromkeys(keys, torch.full((64,), value)), common))
            if not self._stock:
                self._write_record(folder, moment, optimizer)
            age(folder, moment)
            if track:
                (folder.parent / TRACKER).write_text(str(iteration))
        return self

    def _write_record(self, folder, moment, optimizer):
        last, branch = self._record, self._branch
        line = last.line | {branch: last.line.get(branch, 0) + 1}
        parent = os.path.relpath(self._last, folder) if self._last else ""
        self._last, self._record = (
            folder,
            ancestry.Record(
                line,
                branch,
                float(moment),
                folder.name,
                parent,
                last.id,
                last.unknown_to,
                optimizer,
            ),
        )
        ancestry.write(folder, self._record)
        ancestry.write_head(folder.parent, self._record)
