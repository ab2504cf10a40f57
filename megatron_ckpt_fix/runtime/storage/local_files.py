"""The files of nvidia-resiliency-ext's local checkpoints: one for each rank, on its own node."""

import contextlib
import pickle
import socket
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import report
from ..collectives import failing_together
from ..disk.allowlist import dotted_name
from ..disk.torch_zip import whole_archive
from ..errors import Damaged, typed_like, way_to_stock
from . import attempt
from .safe_pickle.trust import trusted_by_torch
from .safe_pickle.unpickling import ArchiveUnpickler, Garbled

# The iteration that each manager last read. Megatron-LM reads it twice for one load.
_last_read: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class _Unrestricted(ArchiveUnpickler):
    """As in stock, since the manager also serves other frameworks, with classes of their own."""

    def find_class(self, module: str, name: str) -> Any:
        # torch has its own stand-ins for the storage classes, which are deprecated.
        found = trusted_by_torch(dotted_name(module, name))
        return pickle.Unpickler.find_class(self, module, name) if found is None else found


def read_local_file(path: Path) -> Any:
    """Checks each record as it is read. A missing file is left to the manager to report."""
    try:
        with open(path, "rb") as file:
            archive = whole_archive(file)
            return _Unrestricted(archive, to_cpu=False, first=None, mapped=False).read().value
    except Damaged as error:
        refusal = Garbled(
            f"on {socket.gethostname()}, {error}. Remove that file and start again: the job then "
            "takes a replica if there is one, or else the newest checkpoint that is left. "
            f"{way_to_stock('local-checkpoint-read-unchecked')}"
        )
        raise typed_like(refusal, error) from error.__cause__


@contextlib.contextmanager
def local_load_failing_together(manager: Any) -> Iterator[None]:
    """Around the reading of this rank's files, before any replica is sent."""
    timer, iteration = report.Timer("load", "local"), manager.latest_iteration
    recovering = attempt.current()
    with recovering.failing_together(is_local_file=True) if recovering else failing_together():
        yield
    if _last_read.get(manager) != iteration:
        _last_read[manager] = iteration
        report_local(timer, manager, iteration)


def report_local(timer: report.Timer, manager: Any, iteration: int, **fields: object) -> None:
    if folder := getattr(manager, "local_ckpt_dir", None):  # Another manager may have no files.
        timer.finish(folder, iteration=iteration, **fields)
