"""What each rank has of its own: random state, and perhaps buffers."""

import io
import random
import zlib
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from ..runtime.collectives import broadcast_from_rank_0
from ._job import Job
from ._shards import checksum

STREAMS = "python", "numpy", "torch", "device"  # As the guard names them.


def own_model_state(job: Job, left_out: set[str]) -> dict[str, Any]:
    """Buffers and extra state that differ from rank 0's. Every rank must call it."""
    plain = {n: job.tensors[n] for n in job.buffers if not isinstance(job.tensors[n], DTensor)}
    values = {name: value for name, value in (plain | job.objects).items() if name not in left_out}
    digests = {name: _digest(value) for name, value in values.items()}
    first = broadcast_from_rank_0(lambda: digests)
    return {name: value for name, value in values.items() if digests[name] != first.get(name)}


def random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
    # As lists, since a load with `weights_only` refuses numpy's arrays.
    state["numpy"] = _without_arrays(numpy.random.get_state(legacy=False))
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].clone())
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].clone())


def _digest(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return checksum(value)
    file = io.BytesIO()
    torch.save(value, file)
    return zlib.crc32(file.getvalue())


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, numpy.ndarray) else value
