"""Digests of a rank's random streams: the live ones, and those that a state dict holds."""

import hashlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from ..host_view import host_view
from ..trees import leaves

_SHAPES = (16,), (5056,)  # Of the state of a GPU's generator, and of the host's.


def live_streams() -> dict[str, str]:
    states = {
        "python": random.getstate(),
        "numpy": numpy.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    # Asked for directly, since Megatron's getter would create one.
    module = sys.modules.get("megatron.core.tensor_parallel.random")
    tracker = getattr(module, "_CUDA_RNG_STATE_TRACKER", None)
    if tracker is not None or torch.cuda.is_initialized():
        states["device"] = torch.cuda.get_rng_state()
    if tracker is not None:
        states |= tracker.get_states()
    return {name: _digest(state) for name, state in states.items()}


def streams_in(tree: Any) -> Iterator[str]:
    """The digest of each thing in a state dict that looks like a generator's state."""
    for path, leaf in leaves(tree, is_leaf=_is_state):
        is_object = type(leaf).__name__ == "ShardedObject"
        # An extra state is a pickle of Transformer Engine's, as bytes.
        if (is_object or _is_state(leaf)) and "_extra_state" not in str(path):
            yield from streams_in(leaf.data) if is_object else [_digest(leaf)]


def _is_state(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) is torch.Tensor and value.dtype == torch.uint8 and value.shape in _SHAPES
    if isinstance(value, tuple) and len(value) in (3, 5):  # Python's, and numpy's.
        words = value[1]
        return isinstance(words, tuple | numpy.ndarray) and len(words) in (624, 625)
    return isinstance(value, torch.Generator)


def _digest(state: Any) -> str:
    if isinstance(state, torch.Generator):
        state = state.get_state()
    if isinstance(state, torch.Tensor):
        content = host_view(state.cpu()).tobytes()
    elif isinstance(state, tuple):
        content = numpy.asarray(state[1], numpy.uint32).tobytes() + repr(state[2:]).encode()
    else:  # numpy's, if the user has given it another kind of generator.
        content = repr(state).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()
