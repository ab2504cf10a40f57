"""What each rank has of its own: random state, position in the data, and perhaps buffers."""

import random
import zlib
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from ..runtime.ranks import from_first_rank
from ._job import Job
from ._shards import as_bytes

STREAMS = "python", "numpy", "torch", "device"  # As the guard names them.


def own_buffers(job: Job, names: set[str]) -> dict[str, torch.Tensor]:
    """Those that differ from rank 0's, as a batch norm's statistics do. Every rank must call it."""
    plain = [name for name in names if not isinstance(job.tensors[name], DTensor)]
    digests = {name: zlib.crc32(as_bytes(job.tensors[name]).numpy().data) for name in plain}
    first = from_first_rank(lambda: digests)
    return {name: job.tensors[name].cpu().clone() for name in plain if digests[name] != first[name]}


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


def set_position(data: Any, state: Any) -> None:
    data.load_state_dict(state)
    # This makes a StatefulDataLoader start its iterator now. That draws a seed from torch's
    # generator, which the run that was never stopped does not do at this point.
    data.state_dict()


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, numpy.ndarray) else value
