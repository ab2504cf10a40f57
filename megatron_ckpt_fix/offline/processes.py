"""Runs tasks in forked processes, which also keeps a crash on bad input from ending the command.

`multiprocessing` takes longer to import than a small check takes, and does not tell at which task
a process died.
"""

import gc
import mmap
import os
import pickle
import resource
import select
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from ..runtime.errors import CheckpointFixError
from .limits import PastLimit

Task = TypeVar("Task")
Result = TypeVar("Result")

_DEATHS = {
    signal.SIGVTALRM: "is garbled, or takes longer to read than the limit",
    signal.SIGSEGV: "is garbled, or nested deeper than the limit",
    signal.SIGBUS: "cannot be read, or was changed meanwhile",
}
_may_fork = True


def run_shares(
    function: Callable[[Task], Result],
    shares: Sequence[Sequence[Task]],
    on_wait: Callable[[list[int]], object],
) -> list[list[Result]]:
    """A process for each share. `on_wait` is told how many tasks of each are done."""
    if not _may_fork:
        return [list(map(function, share)) for share in shares]
    positions = memoryview(mmap.mmap(-1, 8 * len(shares) or 8)).cast("Q")
    running: dict[int, tuple[int, int]] = {}  # By pipe: the share's number, and the process.
    results: list[list[Result]] = [[] for _ in shares]
    try:
        for number, share in enumerate(shares):
            source, sink = os.pipe()
            if (process := os.fork()) == 0:
                os.close(source)
                _work(function, share, positions[number:], sink)
            running[source] = number, process
            os.close(sink)
        while running:
            for source in select.select(list(running), [], [], 0.25)[0]:
                number, process = running[source]
                with open(source, "rb", closefd=False) as pipe:
                    message = pipe.read()
                del running[source]
                os.close(source)
                status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
                results[number] = _outcome(message, status, shares[number][positions[number]])
            on_wait(positions.tolist())
    finally:
        for source, (_, process) in running.items():
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
            os.close(source)
    return results


def run_batch(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """In one process, which also does the work that `function` would fork for.

    That is for small tasks, whose forks take longer than their work. If one of them ends the
    process, each is done again in the usual way, so that only that one is blamed.
    """

    def without_forks(task: Task) -> Result:
        global _may_fork
        _may_fork = False
        return function(task)

    try:
        return run_shares(without_forks, [tasks], lambda positions: None)[0]
    except CheckpointFixError:
        return list(map(function, tasks))


def _work(
    function: Callable[[Any], object], share: Sequence[object], position: memoryview, sink: int
) -> NoReturn:
    status, parent = 1, os.getppid()
    try:
        gc.disable()  # A collection would copy each page of the parent's index.
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        outcome: Any = []
        try:
            for position[0], task in enumerate(share):
                if os.getppid() != parent:
                    os._exit(status)
                outcome.append(function(task))
        except (CheckpointFixError, OSError, MemoryError, RecursionError) as error:
            outcome = error
        except Exception:
            outcome = RuntimeError(traceback.format_exc())
        with open(sink, "wb") as pipe:
            pickle.dump(outcome, pipe)
        status = 0
    finally:
        os._exit(status)


def _outcome(message: bytes, status: int, last_task: object) -> Any:
    if -status in _DEATHS:
        raise PastLimit(f"{last_task} {_DEATHS[signal.Signals(-status)]}")
    if status:
        raise CheckpointFixError(f"the process that read {last_task} ended with status {status}")
    outcome = pickle.loads(message)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
