"""Lets a framework's own patches of torch's reader and planner run, behind our checks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed.checkpoint import default_planner, filesystem

from .indexed_folder import IndexedFolder
from .read_ahead import read_ahead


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


def _is_of(module: Any, function: Any) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    if getattr(function, "__globals__", None) is vars(contextlib):
        function = function.__wrapped__
    return getattr(function, "__globals__", None) is vars(module)


def _is_transformed(place: Any) -> bool:
    """As by torch's compression. Such an item is no archive until torch's reader has undone it."""
    return bool(getattr(place, "transform_descriptors", None))
