"""Trains in a framework's way, in new processes for each job. The other end is frameworks/runs.py.

The framework's module has a class `Trainer`, which takes a seed, the folder to resume from and
the test's options. It has `train(step)`, `save(folder)` and `finish()`, and perhaps
`export(folder)`, which writes the weights alone.
"""

import functools
import importlib
import logging
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy
from serving import serve

from megatron_ckpt_fix import status
from megatron_ckpt_fix.runtime import settings
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed

SAVED, LAST = 3, 6


def work(folder, seed, options, load=None, export=False, lose_moment=False):
    random.seed(seed)
    numpy.random.seed(seed)
    trainer, steps = framework.Trainer(seed, load and Path(load), **options), {}
    if lose_moment:
        inner = trainer.optimizer.chained_optimizers[0].optimizer
        next(iter(inner.state.values()))["exp_avg"].zero_()
    if export:
        trainer.export(folder)
    else:
        for step in range(SAVED + 1 if load else 1, LAST + 1):
            steps[step] = trainer.train(step)
            if step == SAVED:
                trainer.save(folder)
    trainer.finish()
    said = [(record.levelname, record.getMessage()) for record in records]
    return {"steps": steps, "said": said, "status": status()}


def answer(job):
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=root))
    ranks, disable = job.pop("ranks"), job.pop("disable")
    os.environ[settings.STRICT] = job.pop("strict")
    os.environ[settings.ALLOW_MISSING] = job.pop("missing", "")
    try:
        seen = launcher.run(functools.partial(work, folder, **job), ranks, disable, "log")
    except RankFailed as error:
        return {"folder": str(folder), "error": str(error)}
    return seen[0] | {"folder": str(folder), "steps": [rank["steps"] for rank in seen]}


if __name__ == "__main__":
    module, root = sys.argv[1:]
    machine.prepare("fused", on_gpu=False)
    framework = importlib.import_module(module)
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)
    launcher = Launcher("fused", False, Path(root), fork=True, timeout=300)
    serve(answer)
