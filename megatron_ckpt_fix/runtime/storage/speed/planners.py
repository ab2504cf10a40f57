"""Spares torch's planners from comparing each chunk of a tensor with each other one."""

import copy
import functools
import math
from typing import Any

import torch
from torch.distributed.checkpoint import default_planner, planner_helpers
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from .grid import Grid
from .torch_code import are_of, calling


def plan_on_grids(planner: Any) -> None:
    """Puts one of the classes below between Megatron's planner and torch's, for this object."""
    theirs: Any = type(planner)
    for ours in (_SavePlanner, _LoadPlanner):
        if theirs.__bases__ == ours.__bases__:  # Not so for a framework's subclass.
            planner.__class__ = _joined(theirs, ours)


@functools.cache
def _joined(theirs: type, ours: type) -> type:
    def pickled_as_theirs(planner: Any) -> Any:
        return object.__new__, (theirs,), vars(planner)

    members = {"__module__": theirs.__module__, "__reduce__": pickled_as_theirs}
    return type(theirs)(theirs.__name__, (theirs, ours), members)


class _SavePlanner(DefaultSavePlanner):
    def _create_global_plan(self, *arguments: Any, **options: Any) -> Any:
        create: Any = super()._create_global_plan
        if not are_of(default_planner, create, vars(default_planner).get("_validate_global_plan")):
            return create(*arguments, **options)
        return calling(create, _validate_global_plan=validate)(self, *arguments, **options)


class _LoadPlanner(DefaultLoadPlanner):
    def create_local_plan(self) -> Any:
        create: Any = super().create_local_plan
        for_all = default_planner.create_default_local_load_plan
        for_one = vars(default_planner).get("_create_read_items")
        if not (
            are_of(default_planner, create, for_all)
            and are_of(planner_helpers, for_one, planner_helpers.create_read_items_for_chunk_list)
        ):
            return create()
        for_one = calling(for_one, create_read_items_for_chunk_list=read_items)
        for_all = calling(for_all, _create_read_items=for_one)
        return calling(create, create_default_local_load_plan=for_all)(self)


def validate(plans: list[Any], index: Any) -> Any:
    """torch's own verdict, on all but the tensors that are surely sound."""
    entries, doubtful = index.state_dict_metadata.items(), copy.copy(index)
    doubtful.state_dict_metadata = {key: each for key, each in entries if not _is_tiled(each)}
    return default_planner._validate_global_plan(plans, doubtful)


def _is_tiled(entry: Any) -> bool:
    if not isinstance(entry, TensorStorageMetadata) or len(entry.chunks) < 2:
        return False
    grid, volume = Grid.of(entry.chunks), sum(math.prod(chunk.sizes) for chunk in entry.chunks)
    return grid is not None and grid.lies_within(entry.size) and volume == math.prod(entry.size)


def read_items(key: str, entry: Any, wanted: list[Any]) -> list[ReadItem]:
    """Those that torch would make."""
    items = _read_items_on_grid(key, entry.chunks, wanted) if len(wanted) > 1 else None
    if items is None:
        return planner_helpers.create_read_items_for_chunk_list(key, entry, wanted)
    return items


def _read_items_on_grid(key: str, stored: list[Any], wanted: list[Any]) -> list[ReadItem] | None:
    grid, items = Grid.of(stored), []
    if grid is None or not grid.axes:
        return None
    for position, box in enumerate(wanted):
        is_usual = len(box.offsets) == len(box.sizes) == len(grid.axes) and min(box.sizes) > 0
        if not is_usual or (numbers := grid.overlapping(box)) is None:
            return None
        target = MetadataIndex(key, box.offsets, position)
        for number in numbers:
            chunk = stored[number]
            source = MetadataIndex(key, chunk.offsets, number)
            in_box, in_chunk, lengths = _shared(box, chunk)
            items.append(
                ReadItem(
                    type=LoadItemType.TENSOR,
                    dest_index=target,
                    dest_offsets=in_box,
                    storage_index=source,
                    storage_offsets=in_chunk,
                    lengths=lengths,
                )
            )
    return items


def _shared(box: Any, chunk: Any) -> tuple[torch.Size, ...]:
    """Where their common part starts in each, and its sizes."""
    if box == chunk:
        origin = torch.Size([0] * len(box.sizes))
        return origin, origin, torch.Size(box.sizes)
    axes = []
    for at, size, its_at, its_size in zip(
        box.offsets, box.sizes, chunk.offsets, chunk.sizes, strict=True
    ):
        start, end = max(at, its_at), min(at + size, its_at + its_size)
        axes.append((start - at, start - its_at, end - start))
    return tuple(map(torch.Size, zip(*axes, strict=True)))
