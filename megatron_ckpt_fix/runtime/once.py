"""Work that any number of ranks may come upon, and that only the first of them does.

The ranks meet in torch's key-value store. A collective would hang, since some may never come.
"""

import collections
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .collectives import size
from .paths import AnyPath

_Value = TypeVar("_Value")

PATIENCE = 300.0  # Seconds, and half of what Megatron gives a collective.
_times_asked: collections.Counter[str] = collections.Counter()


def once_for_the_job(key: str, work: Callable[[], _Value]) -> _Value:
    """`key` names all that the result depends on, and the result must survive JSON.

    Ranks share a result only if no collective of the whole job lies between their calls, and no
    rank gets the same one twice. A rank does the work itself if the store is of no use, or if the
    first rank fails or takes too long. So the work must be safe to repeat, and hold no collective.
    """
    if size() == 1:
        return work()
    try:
        store, name = dist.distributed_c10d._get_default_store(), _occasion(key)
        is_first = store.add(f"{name}/claims", 1) == 1
        results: list[_Value] = [] if is_first else _awaited(store, name)
    except (RuntimeError, AttributeError):  # The store is gone, or the backend is of another kind.
        is_first, results = False, []
    try:
        results = results or [work()]
    finally:
        if is_first:
            with contextlib.suppress(RuntimeError):
                store.set(name, json.dumps(results))
    return results[0]


def state_of(folder: AnyPath) -> str:
    """For a key. It changes with the folder's entries, and differs for a copy on another node."""
    try:
        return f"{folder} {os.stat(folder).st_mtime_ns}"
    except OSError:  # The work meets that too.
        return str(folder)


def _occasion(key: str) -> str:
    world: Any = dist.group.WORLD
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives its ranks.
    moment = ascii((key, restarts, world._get_sequence_number_for_group()))
    digest = hashlib.sha256(moment.encode()).hexdigest()
    _times_asked[digest] += 1
    return f"megatron_ckpt_fix/{digest}/{_times_asked[digest]}"


def _awaited(store: Any, name: str) -> list[Any]:
    """It polls, since `wait` would lock NCCL's watchdog out of the store."""
    deadline, pause = time.monotonic() + PATIENCE, 0.005
    while not store.check([name]):
        if time.monotonic() > deadline:
            return []
        time.sleep(pause)
        pause = min(2 * pause, 1.0)
    results: list[Any] = json.loads(store.get(name))
    return results
