"""Where a rank's tensors lie in the whole model, as a sharded state dict says."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..trees import OF_MEGATRON, leaves
from .fingerprints import Box, is_readable


class Piece(NamedTuple):
    """The elements of a live tensor from `start` on fill a box of the tensor that `name` means."""

    name: str
    start: int
    box: Box

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.box.shape)


def sharded_entries(tree: Any) -> Iterator[Any]:
    """Megatron's `ShardedTensor`s, factories and objects."""
    return (leaf for _, leaf in leaves(tree, OF_MEGATRON) if hasattr(leaf, "replica_id"))


def pieces_of(entry: Any) -> list[Piece]:
    """None, unless the entry is stored as plain runs of its tensor, as gated MLPs' halves are."""
    tensor = entry.data
    if not (is_readable(tensor) and tensor.is_contiguous()):
        return []
    pieces = []
    for part in sharded_entries(entry.build()) if hasattr(entry, "build_fn") else [entry]:
        data = part.data
        is_plain = is_readable(data) and data.is_contiguous()
        if not is_plain or part.flattened_range is not None or data.dtype != tensor.dtype:
            return []
        stacked = part.prepend_axis_num  # Layers and experts.
        name = part.key + "".join(f"[{index}]" for index in part.global_offset[:stacked])
        shapes = part.global_shape[stacked:], part.global_offset[stacked:], part.local_shape
        start = (data.data_ptr() - tensor.data_ptr()) // tensor.element_size()
        pieces.append(Piece(name, start, Box(*(tuple(map(int, each)) for each in shapes))))
    pieces.sort(key=lambda piece: piece.start)
    starts, stops = [piece.start for piece in pieces], [piece.stop for piece in pieces]
    return pieces if [*starts, tensor.numel()] == [0, *stops] else []
