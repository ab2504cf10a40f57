"""The tensors of the output, and the pieces of the input that fill each of their chunks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...runtime.disk.atlas import Atlas
from ...runtime.disk.boxes import Box
from ...runtime.disk.layout_map import ShardMap
from ...runtime.errors import CheckpointFixError
from ...runtime.wording import some_of
from ..masters.flattened import cells_of
from ..masters.pieces import MappedState, Piece
from ..reader.catalogue import Item, Tensor
from ..reader.checkpoint import Checkpoint

# What is in front: a framework's name for the model, and the optimizer's place in its chain.
STATE_KEY = re.compile(r"(.*?)((?:chained_\d+\.)*)optimizer\.state\.(\w+)\.(.+)")
MASTER = "param"
_FLOAT32_HOLDS = ("float32", "bfloat16", "float16", "int16")
_LARGEST_PIECE = 4 << 20  # A chunk that is not stored in row order is copied a piece at a time.


class NewTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    chunks: dict[Box, list[Piece]]


Keyed = Iterator[tuple[str, NewTensor]]


class Unconvertible(CheckpointFixError):
    """It says why, and the caller adds which checkpoint and what else may be done."""


def carried_over(tensor: Tensor, true_shape: tuple[int, ...] | None) -> NewTensor:
    """With the same values. `true_shape` is for one that is stored flattened."""
    if true_shape is not None:
        return NewTensor(tensor.dtype, true_shape, cells_of(tensor, true_shape))
    chunks = [chunk for chunk in tensor.chunks if chunk.elements] or tensor.chunks[:1]
    boxes = {Box(chunk.offsets, chunk.sizes): chunk for chunk in chunks}
    return NewTensor(tensor.dtype, tensor.shape, {b: _pieces(c, b) for b, c in boxes.items()})


def from_buckets(checkpoint: Checkpoint, maps: Iterable[ShardMap]) -> Keyed:
    """Each run of a bucket becomes a chunk, so the chunks are those of the weights."""
    optimizers: dict[str, list[ShardMap]] = defaultdict(list)
    for shard in maps:
        optimizers[shard.shard.rpartition("optimizer.distributed.")[0]].append(shard)
    for prefix, shards in sorted(optimizers.items()):
        atlas = Atlas(shards)
        _require_whole_tensors(atlas)
        mapped = MappedState(checkpoint, atlas)
        for key, sources in atlas.sources.items():
            boxes, states = sorted(source.run.box for source in sources), mapped.states_of(key)
            if MASTER in states:
                states.pop("master_param", None)  # CPU offload's second name for the same values.
            for state, dtype in states.items():
                chunks = {box: mapped.pieces(key, state, box) for box in boxes}
                name = f"{prefix}optimizer.state.{state}.{key}"
                yield name, _widened(name, NewTensor(dtype, atlas.shapes[key], chunks))


def from_model_space(tensors: dict[str, NewTensor]) -> Keyed:
    """Takes them unflattened. The format has another name for the master weights."""
    for key, tensor in tensors.items():
        if not (found := STATE_KEY.fullmatch(key)):
            yield key, tensor
            continue
        owner, chain, state, name = found.groups()
        weight = tensors.get(owner + name)
        if weight and weight.shape != tensor.shape:
            raise Unconvertible(
                f"the optimizer's state of {name} has the shape {list(tensor.shape)}, but its "
                f"weights have {list(weight.shape)}, as with the legacy GroupedMLP"
            )
        if (
            state == "master_param"
            and f"{owner}{chain}optimizer.state.fp32_param.{name}" in tensors
        ):
            continue
        state = MASTER if state == "fp32_param" else state
        yield f"{owner}{chain}optimizer.state.{state}.{name}", _widened(key, tensor)


def without_chain(key: str) -> str:
    found = STATE_KEY.fullmatch(key)
    return found[1] + key[found.end(2) :] if found else key


def by_key(tensors: Iterable[tuple[str, NewTensor]]) -> dict[str, NewTensor]:
    found: dict[str, NewTensor] = {}
    for key, tensor in tensors:
        if found.setdefault(key, tensor) is not tensor:
            raise Unconvertible(f"two of its tensors would be named {key}")
    return found


def _pieces(chunk: Item, box: Box) -> list[Piece]:
    starts = range(0, box.size, _LARGEST_PIECE)
    blocks = (each for start in starts for each in box.blocks(start, start + _LARGEST_PIECE))
    return [Piece(chunk, first, block) for first, block in blocks]


def _widened(key: str, tensor: NewTensor) -> NewTensor:
    """Megatron gathers all state into float32, even the int16 remainders of master weights."""
    if tensor.dtype not in _FLOAT32_HOLDS:
        raise Unconvertible(f"{key} is {tensor.dtype}, which float32 does not stand for")
    return tensor._replace(dtype="float32")


def _require_whole_tensors(atlas: Atlas) -> None:
    if "" in atlas.unplaced:
        raise Unconvertible(
            "the job that saved it did not give its optimizer the model's sharded state dict, so "
            "its map does not name every parameter"
        )
    if atlas.unplaced:
        raise Unconvertible(
            "the model stores these through a factory that does more than cut them into runs of "
            f"rows: {some_of(atlas.unplaced)}"
        )
    if partial := [k for k in atlas.sources if not atlas.covers(k, Box.all_of(atlas.shapes[k]))]:
        raise Unconvertible(
            "fully_reshardable cannot hold state for only a part of a tensor, as when some layers "
            f"are frozen: {some_of(partial)}"
        )
