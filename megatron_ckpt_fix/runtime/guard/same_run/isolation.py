"""Runs a user's code in a forked process, where it cannot move the job's state."""

import contextlib
import gc
import json
import os
import select
import signal
import stat
import warnings
from collections.abc import Callable
from typing import Any

import torch

SECONDS = 30  # The other ranks wait for this one.


class Unreadable(Exception):
    """Says why, in a few words."""


def in_a_fork(work: Callable[[], Any]) -> Any:
    """As a data loader's worker is made. The result must be plain, and fit into a pipe's buffer."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as answers:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # About threads.
                child = os.fork()
            if not child:
                _answer(work, writer)
        finally:
            os.close(writer)
        waiting = select.poll()
        waiting.register(reader, select.POLLIN)
        try:
            answer = answers.read(1 << 16) if waiting.poll(SECONDS * 1000) else None
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if not answer:
        raise Unreadable(f"reading it {'crashed' if answer == b'' else f'took over {SECONDS} s'}")
    result, failure = json.loads(answer)
    if failure:
        raise Unreadable(failure)
    return result


def reason_of(error: BaseException) -> str:
    """Without a foreign error's text, which may hold a URL with its credentials."""
    return str(error) if isinstance(error, Unreadable) else f"reading raised {type(error).__name__}"


def _answer(work: Callable[[], Any], pipe: int) -> None:
    try:
        try:
            gc.disable()  # The job's garbage may hold a GPU's memory, or a loader's workers.
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            _unshare_descriptors(pipe)
            answer = work(), ""
        except Exception as error:
            answer = None, reason_of(error)
        os.write(pipe, json.dumps(answer).encode())
    finally:
        os._exit(0)


def _unshare_descriptors(keep: int) -> None:
    """A fork shares each file's offset, and each connection, with the job."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {keep, nothing}:
        own = nothing
        with contextlib.suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if descriptor > 2 and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        if own not in (nothing, descriptor):
            os.close(own)
