"""The flattened tensors of `fully_sharded_model_space`, as pieces of the model's tensors.

Such a tensor is stored as a grid with one cell for each shard of the model's tensor, and a further
axis along which each cell's elements lie in row order. The index keeps the true shape aside.
"""

import math
from collections import defaultdict
from pathlib import Path

from ...runtime.disk.boxes import Box
from ...runtime.errors import Damaged
from ...runtime.paths import INDEX
from ..reader.catalogue import Tensor
from ..reader.checkpoint import Checkpoint
from ..reader.leaves import checked_sizes
from ..reader.pickles import unpickled
from ..workers import isolated
from .pieces import Piece

_TRUE_SHAPE = "nd_reformulated_orig_global_shape"


def flattened_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The true shape of each tensor that is stored flattened."""

    def read(path: Path) -> dict[str, tuple[int, ...]]:
        content = checkpoint.stored.read(INDEX)
        if _TRUE_SHAPE.encode() not in content:
            return {}
        with unpickled(content, path) as (index, _):
            return {
                key: checked_sizes(notes[_TRUE_SHAPE])
                for key, notes in getattr(index, "mcore_data", {}).items()
                if _TRUE_SHAPE in notes and key in checkpoint.tensors
            }

    path = checkpoint.folder / INDEX
    shapes = isolated(read, path)
    for key, shape in shapes.items():
        if not _is_grid_over(checkpoint.tensors[key], shape):
            raise Damaged(f"{path} is damaged: {key!r} is no flattened tensor of {list(shape)}")
    return shapes


def cells_of(tensor: Tensor, shape: tuple[int, ...]) -> dict[Box, list[Piece]]:
    """Each cell that is stored, as a box of the true shape, with its pieces in row order."""
    sizes = tuple(whole // count for whole, count in zip(shape, tensor.shape[:-1], strict=True))
    cells: dict[Box, list[Piece]] = defaultdict(list)
    for chunk in (each for each in tensor.chunks if each.elements):
        *place, start = chunk.offsets
        cell = Box(tuple(n * size for n, size in zip(place, sizes, strict=True)), sizes)
        blocks = cell.blocks(start, start + chunk.elements)
        cells[cell] += [Piece(chunk, first - start, block) for first, block in blocks]
    return dict(cells)


def _is_grid_over(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    grid = tensor.shape[:-1]
    return (
        len(tensor.shape) == len(shape) + 1
        and math.prod(tensor.shape) == math.prod(shape)
        and all(count and whole % count == 0 for whole, count in zip(shape, grid, strict=True))
        and all(chunk.elements in (0, chunk.sizes[-1]) for chunk in tensor.chunks)
    )
