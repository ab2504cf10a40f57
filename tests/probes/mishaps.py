"""Saves during which something goes wrong: a kill, a write error, or a writer's death."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time

import torch.distributed as dist
import toy

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.truncate")


class Mishap:
    """Made before the ranks are forked, so that they and their writers share its count."""

    def __init__(self, kind, when, folder, mode):
        self._kind, self._when, self._folder, self._mode = kind, when, str(folder), mode
        self._count = multiprocessing.Value("i", 0)
        self._ranks = multiprocessing.RawArray("i", 8)

    def __call__(self):
        """One rank's error if any, the number of file operations, and the seconds taken."""
        self._ranks[dist.get_rank()] = os.getpid()
        dist.barrier()
        sys.addaudithook(self._audit)
        fsync = os.fsync
        os.fsync = lambda descriptor: (self._operation(), fsync(descriptor))[1]
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if self._kind == "timed kill" and dist.get_rank() == 0:
            threading.Timer(self._when, self._kill).start()
        if self._kind == "size limit" and dist.get_rank() == dist.get_world_size() - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self._when, limits[1]))
        start = time.monotonic()
        error = toy.error_of(lambda: toy.save(self._folder, toy.NEW, self._mode))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return error, self._count.value, time.monotonic() - start

    def _audit(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and str(arguments[0]).startswith(f"{self._folder}/"):
            is_writer = os.getpid() not in self._ranks and str(arguments[0]).endswith(".distcp")
            if (
                self._kind == "dead writer"
                and is_writer
                and os.getpgrp() == self._ranks[self._when]
            ):
                os.kill(os.getpid(), signal.SIGKILL)
            self._operation()

    def _operation(self):
        with self._count.get_lock():
            self._count.value += 1
            is_due = self._count.value == self._when
        if is_due and self._kind == "kill":
            self._kill()
        if is_due and self._kind == "write error":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _kill(self):
        """Each rank leads a process group, which holds its writers."""
        for group in sorted(filter(None, self._ranks), key=lambda group: group == os.getpgrp()):
            os.killpg(group, signal.SIGKILL)
