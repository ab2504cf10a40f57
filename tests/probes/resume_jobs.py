"""Trains to a save, or from one, in any scenario. A resume is held against the unbroken run."""

import dataclasses
import functools
import logging
import logging.handlers
import os
import sys
import tempfile
from pathlib import Path

from serving import serve

from megatron_ckpt_fix.parity.comparison import compare
from megatron_ckpt_fix.parity.trace import Trace
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed
from megatron_ckpt_fix.selftest.scenarios import Scenario
from megatron_ckpt_fix.selftest.trial import _train

STOP, END = 2, 4


def warnings_of(work, variables):
    os.environ.update(variables)
    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("megatron_ckpt_fix").addHandler(log)
    work()
    return [record.getMessage() for record in log.buffer if record.levelno >= logging.WARNING]


def load_and_save(scenario, source, target):
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, 7, resuming=True)
    saving.load(job, source, random=False)
    saving.save(job, target)


def train(scenario, disable, steps, source=None, target=None, variables=()):
    trace = Path(tempfile.mkdtemp(dir=root))
    work = functools.partial(_train, scenario, steps, source, target, trace)
    said = launcher.run(lambda: warnings_of(work, variables), scenario.ranks, disable, "run")
    return Trace(trace), said[0]


@functools.cache
def unbroken(scenario):
    return train(scenario, "all", range(END))[0]


def save(scenario, disable, target):
    train(scenario, disable, range(STOP), target=Path(target))
    return target


def resume(scenario, disable, source, variables=()):
    """`exact` or `drift`, and then each warning."""
    trace, said = train(scenario, disable, range(STOP, END), Path(source), variables=variables)
    result = compare(unbroken(dataclasses.replace(scenario, before_load="")), trace)
    assert len(result.steps) == END - STOP
    return "; ".join(["drift" if result.mismatches else "exact", *said])


def move(scenario, disable, source, target):
    work = functools.partial(load_and_save, scenario, Path(source), Path(target))
    launcher.run(work, scenario.ranks, disable, "run")
    return target


def run(job):
    action, options, *arguments = job
    try:
        return {"save": save, "resume": resume, "move": move}[action](
            Scenario("test", adam, **options), *arguments
        )
    except RankFailed as error:
        return str(error)


if __name__ == "__main__":
    adam = sys.argv[1]
    machine.prepare(adam, False)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        launcher = Launcher(adam, False, root, fork=True)
        serve(run)
