"""Megatron's loads of a `torch_dist` checkpoint, through the checks and the restricted loader."""

import contextlib
import contextvars
import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from .archive import Archive
from .errors import CheckpointFixError, Damaged
from .layout import COMMON, CONFIG, INDEX, SIDECAR, AnyPath, is_local
from .neighbours import naming_alternative
from .ranks import failing_together
from .report import warn
from .stored import Stored, check_config
from .tensor_reader import TensorReader
from .trust import Untrusted, refusal, untrusted
from .unknown_names import untrusted_in
from .unpickling import load_archive, names_in_extra_state

_sharing: contextvars.ContextVar[Any] = contextvars.ContextVar(
    "sharing", default=contextlib.nullcontext
)


class CheckedReader(FileSystemReader):
    def __init__(self, checkpoint: AnyPath, cache_metadata: bool = False) -> None:
        super().__init__(os.fspath(checkpoint))
        # Now, since torch would take an error in `read_metadata` for a file that is absent.
        with _explained(checkpoint) as folder:
            self._stored = Stored(folder, cache_metadata)
            self._index = self._stored.index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._index

    def read_data(self, plan: Any, planner: Any) -> "torch.futures.Future[None]":
        with _sharing.get()(), _explained(self._stored.folder):
            self._read(plan, planner)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _read(self, plan: Any, planner: Any) -> None:
        wanted = defaultdict(list)
        for request in plan.items:
            wanted[request.storage_index].append(request)
        tensors = TensorReader(planner)
        for key, archive in self._stored.items(wanted):
            if wanted[key][0].type == LoadItemType.BYTE_IO:
                for request in wanted[key]:
                    _place(planner, request.dest_index.fqn, _load_object(key.fqn, archive))
                continue
            chunk = self._index.state_dict_metadata[key.fqn].chunks[key.index]
            tensors.deliver(archive, chunk.sizes, wanted[key])


@contextlib.contextmanager
def refusals_shared(strategy: Any, validating: bool, group: Any = None) -> Iterator[None]:
    """Ranks read different items. Where they load together, what one refuses they all do."""
    sharing: Any = contextlib.nullcontext
    if validating:
        sharing = functools.partial(failing_together, group)
    elif hasattr(strategy, "parallelization_group"):
        sharing = functools.partial(failing_together, strategy.parallelization_group)
    token = _sharing.set(sharing)
    try:
        yield
    except CheckpointException as wrapped:
        for error, _ in wrapped.failures.values():
            if isinstance(error, CheckpointFixError):
                raise error from None
        raise
    finally:
        _sharing.reset(token)


def refuse_damaged_config(checkpoint: AnyPath) -> None:
    if is_local(checkpoint) and os.path.exists(os.path.join(checkpoint, CONFIG)):
        with _explained(checkpoint) as folder:
            check_config(folder)


def read_common_file(checkpoint: AnyPath) -> Any:
    with _explained(checkpoint) as folder, _opened(folder).common() as archive:
        return load_archive(archive)


def read_common_item(checkpoint: AnyPath, key: str, cache_metadata: bool = False) -> Any:
    with _explained(checkpoint) as folder:
        stored = _opened(folder, cache_metadata)
        if MetadataIndex(key) not in stored.index.storage_data:
            raise Damaged(f"{folder / COMMON} is missing, and {folder / INDEX} has no {key}")
        (values,) = [_load_object(key, item) for _, item in stored.items([MetadataIndex(key)])]
    return values[0]


def _opened(folder: Path, cache_metadata: bool = False) -> Stored:
    stored = Stored(folder, cache_metadata)
    if stored.lacks_sidecar:
        warn(f"{folder / SIDECAR} is missing, so a file from another save would not be noticed")
    return stored


@contextlib.contextmanager
def _explained(checkpoint: AnyPath) -> Iterator[Path]:
    folder = Path(os.path.realpath(checkpoint))  # Also lest a link be moved during the load.
    try:
        with naming_alternative(folder.parent, folder):
            yield folder
    except Untrusted as error:
        raise refusal(folder, error.names | untrusted_in(folder)) from None


def _load_object(key: str, archive: Archive) -> Any:
    value = load_archive(archive, to_cpu=False)
    if "_extra_state" in key and (names := untrusted(names_in_extra_state(value))):
        raise refusal(archive.name, names)
    return value


def _place(planner: Any, key: str, value: Any) -> None:
    """In place of the planner's `load_bytes`, which unpickles without restriction."""
    if planner.flatten_state_dict:
        set_element(planner.original_state_dict, planner.mappings[key], value)
    else:
        planner.state_dict[key] = value
