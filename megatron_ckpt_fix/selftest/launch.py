"""Runs a function in new processes, one for each rank, joined in a process group on loopback."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._activation import apply
from ..runtime import settings
from . import machine
from .scenarios import Adam

_Result = TypeVar("_Result")


class RankFailed(Exception):
    """Its message is one line, from the rank that failed first."""


@dataclass(frozen=True)
class Launcher:
    adam: Adam
    on_gpu: bool
    folder: Path
    fork: bool  # Much faster than importing Megatron again, but impossible once CUDA has started.
    timeout: float = 120

    def run(
        self, work: Callable[[], _Result], ranks: int, disable: str, label: str
    ) -> list[_Result]:
        """Each rank's result. `disable` is the value of the variable in those processes."""
        folder = Path(tempfile.mkdtemp(prefix=f"{label}-", dir=self.folder))
        context: Any = multiprocessing.get_context("fork" if self.fork else "spawn")
        processes = []
        try:
            for rank in range(ranks):
                process = context.Process(
                    target=self._be_rank, args=(work, rank, ranks, disable, folder)
                )
                process.start()
                processes.append(process)
            self._wait(processes, folder)
        finally:
            for process in processes:  # The whole group: checkpoint writers can outlive a rank.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
        if self.fork and not self.on_gpu:
            _import_ahead((folder / "0.modules").read_text().split())
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]

    def _wait(self, processes: list[Any], folder: Path) -> None:
        deadline = time.monotonic() + self.timeout
        while (codes := [process.exitcode for process in processes]) != [0] * len(processes):
            if any(codes):
                errors = folder / "errors"
                first = errors.read_text().splitlines()[0] if errors.exists() else ""
                raise RankFailed(first or f"the ranks ended with status {codes}")
            if time.monotonic() > deadline:
                raise RankFailed(f"no result after {self.timeout:g} s")
            time.sleep(0.01)  # Not the sentinels, which a rank's own children keep open.

    def _be_rank(
        self, work: Callable[[], object], rank: int, ranks: int, disable: str, folder: Path
    ) -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ[settings.DISABLE] = disable
        status = 1
        try:
            self._join(rank, ranks, folder)
            (folder / f"{rank}.result").write_bytes(pickle.dumps(work()))
            loaded = [name for name in sys.modules if name.startswith(("megatron.core.", "torch."))]
            (folder / f"{rank}.modules").write_text(" ".join(loaded))
            dist.barrier()
            status = 0
        except BaseException as error:  # torch's CheckpointException is not an Exception.
            traceback.print_exc()
            with (folder / "errors").open("a") as errors:
                errors.write(_summary(error) + "\n")
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)  # An orderly exit would wait for the other ranks.

    def _join(self, rank: int, ranks: int, folder: Path) -> None:
        machine.prepare(self.adam, self.on_gpu)
        apply()
        if self.on_gpu:
            torch.cuda.set_device(rank)
        elif self.fork:
            fork_helper_processes()
        meeting = f"file://{folder / 'rendezvous'}"
        # For Megatron, the CPU device turns the one into the other.
        backend = "gloo" if self.adam == "torch" and not self.on_gpu else "nccl"
        dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=ranks)


def fork_helper_processes() -> None:
    """Else each save starts an interpreter that imports the main script, with no CPU device."""
    fork = multiprocessing.get_context("fork")
    vars(torch.multiprocessing)["get_context"] = lambda method=None: fork


@functools.cache
def gpu_survives_fork() -> bool:
    """Importing Megatron or Transformer Engine may already have started CUDA."""
    probe = multiprocessing.get_context("fork").Process(target=lambda: torch.zeros(1).cuda())
    probe.start()
    probe.join()
    return probe.exitcode == 0


def _import_ahead(modules: list[str]) -> None:
    """What one rank imported lazily, the next would import again. That is half of a small run."""
    for module in modules:
        if module not in sys.modules:
            with contextlib.suppress(ImportError):  # Then each rank goes on importing it.
                importlib.import_module(module)


def _summary(error: BaseException) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1].name
    message = " ".join(re.sub(r"\x1b\[\d*m", "", str(error)).split())
    if len(message) > 600:  # torch's checkpoint errors hold a traceback, with the cause last.
        message = f"{message[:400]} ... {message[-200:]}"
    return f"{type(error).__name__} in {where}{': ' if message else ''}{message}"
