"""Lets a framework's own patches of torch's reader and planner run, behind our checks."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import default_planner, filesystem

from .destinations import Peek
from .indexed_folder import IndexedFolder
from .read_ahead import read_ahead

TORCH_STRATEGY = "megatron.core.dist_checkpointing.strategies.torch"
_TENSOR_STEPS = "lookup", "transform", "resolve", "commit"


def reads_index_itself() -> bool:
    return not _is_of(filesystem, filesystem.FileSystemReader.read_metadata)


def loads_objects_itself(planner: Any) -> bool:
    return not _is_of(default_planner, planner.load_bytes)


def reads_data_itself(planner: Any, places: dict[Any, Any]) -> bool:
    """Whether reading in our own way would leave out something that the job has set up."""
    reader = filesystem.FileSystemReader
    steps = reader.read_data, reader._slice_file, filesystem.FileSystem.create_stream
    return (
        not all(_is_of(filesystem, step) for step in steps)
        or reads_index_itself()
        or loads_objects_itself(planner)
        or any(map(_is_transformed, places.values()))
    )


def peek_for(planner: Any) -> Peek | None:
    """None if the job has its own way with tensors, which may need a target's old values."""
    homes = default_planner, sys.modules.get(TORCH_STRATEGY, default_planner)
    steps = [getattr(planner, f"{step}_tensor", None) for step in _TENSOR_STEPS]
    is_stock = all(any(_is_of(home, step) for home in homes) for step in steps)
    return functools.partial(_peek, planner) if is_stock else None


def verify_items(stored: IndexedFolder, places: dict[Any, Any]) -> None:
    """Beforehand, since a patch need not read through anything that we could check."""
    plain = {key: place for key, place in places.items() if not _is_transformed(place)}
    with contextlib.closing(read_ahead(stored, plain)) as archives:
        for _, archive in archives:
            archive.verify(["data.pkl", *archive.storages()])


@contextlib.contextmanager
def loading_bytes_with(planner: Any, load_bytes: Callable[[Any, Any], None]) -> Iterator[None]:
    """Raises its first error again, since ms-swift's threads drop theirs."""
    errors: list[Exception] = []
    before = vars(planner).get("load_bytes")

    def noting_errors(request: Any, value: Any) -> None:
        try:
            load_bytes(request, value)
        except Exception as error:
            errors.append(error)
            raise

    planner.load_bytes = noting_errors
    try:
        yield
    finally:
        del planner.load_bytes
        if before:
            planner.load_bytes = before
    if errors:
        raise errors[0]


def _peek(planner: Any, request: Any) -> torch.Tensor | None:
    whole = planner.lookup_tensor(request.dest_index)
    if type(whole) not in (torch.Tensor, torch.nn.Parameter) or not whole.is_cpu:
        return None
    part: torch.Tensor = planner.transform_tensor(request, whole.detach())
    return part


def _is_of(module: Any, function: Any) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    if getattr(function, "__globals__", None) is vars(contextlib):
        function = function.__wrapped__
    return getattr(function, "__globals__", None) is vars(module)


def _is_transformed(place: Any) -> bool:
    """As by torch's compression. Such an item is no archive until torch's reader has undone it."""
    return bool(getattr(place, "transform_descriptors", None))
