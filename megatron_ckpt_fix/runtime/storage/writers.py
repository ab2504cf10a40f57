"""Turns a failed or dead checkpoint writer into an error on every rank."""

import contextlib
import multiprocessing.connection
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import CheckpointFixError
from ..joint_save import failing_by_the_commit

_PATIENCE = 10  # Seconds for the results of writers that have all ended to come through.


def collect_from_writers(processes: list[Any], results: Any) -> "queue.Queue[Any]":
    """Every writer's result, or in their place one error, which Megatron passes on to all ranks."""
    collected: queue.Queue[Any] = queue.Queue()

    def read() -> None:
        for _ in processes:
            collected.put(results.get())

    reader = _started(read)  # A writer may die halfway through sending its result.
    while running := [process for process in processes if process.is_alive()]:
        if any(process.exitcode for process in processes):
            break
        multiprocessing.connection.wait([process.sentinel for process in running], timeout=0.1)
    codes = [process.exitcode for process in processes]
    if not any(codes):
        reader.join(_PATIENCE)
        if not reader.is_alive():
            return collected
    for process in processes:
        process.kill()
        process.join()
    failure: queue.Queue[Any] = queue.Queue()
    error = (
        f"a checkpoint writer died (exit statuses {codes}). Did the host run out of memory? To "
        "wait for it as stock does, set MEGATRON_CKPT_FIX_DISABLE=failed-writer-hangs"
    )
    failure.put((0, CheckpointFixError(error)))
    return failure


def join_unless_dead(tasks: Any, worker: Any, requests: Any) -> None:
    """A dead worker reports no result, which fails the save on every rank when it is finalised."""
    waiter = _started(tasks.join)
    while waiter.is_alive() and not has_died(worker, requests):
        waiter.join(0.1)


def has_died(worker: Any, requests: Any) -> bool:
    if worker.is_alive():
        return False
    requests.cancel_join_thread()  # Else this process would wait at its exit for them to be read.
    return True


@contextlib.contextmanager
def index_failing_together(writer: Any) -> Iterator[None]:
    """Rank 0 writes the index while the others wait, so its error is held until they are free."""
    finish, errors = writer.finish, []

    def finish_or_note(*args: object) -> None:
        try:
            finish(*args)
        except Exception as error:
            errors.append(error)

    writer.finish = finish_or_note
    try:
        yield
    finally:
        vars(writer).pop("finish", None)
    with failing_by_the_commit(getattr(writer, "path", None)):
        if errors:
            raise errors[0]


def _started(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
