"""Megatron's loads of a `torch_dist` checkpoint, through the checks and the restricted loader.

The order of its steps is in docs/loading.md of megatron-ckpt-fix.
"""

import contextlib
import contextvars
import copy
import functools
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta

from .. import kinds, report
from ..collectives import failing_together, rank, size
from ..disk import remembered
from ..disk.checked_files import check_config, open_file
from ..disk.overwrites import Watch
from ..disk.torch_zip import Archive, is_old_format, whole_archive
from ..errors import CheckpointFixError, Damaged, megatrons_error, typed_like, way_to_stock
from ..log import warn
from ..paths import COMMON, COMMON_KEY, CONFIG, INDEX, SIDECAR, AnyPath, is_local
from . import attempt, patched_reader
from .indexed_folder import IndexedFolder
from .interrupted_saves import finish_save_once
from .load_context import FIX, LoadContext, explained
from .patched_reader import TORCH_STRATEGY
from .safe_pickle.trust import refusal, untrusted
from .safe_pickle.unpickling import load_archive, names_in_extra_state
from .single_files import read_torch_file
from .tensor_reader import read_items

# Makes the block in which one rank's refusal is raised on the others.
_Sharing = Callable[[], contextlib.AbstractContextManager[None]]
# The first passes a load's context from step to step. The second is set only within a step.
_begun: contextvars.ContextVar[LoadContext | None] = contextvars.ContextVar("begun", default=None)
_current: contextvars.ContextVar[LoadContext | None] = contextvars.ContextVar(
    "current", default=None
)
_report_end: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "report_end", default=None
)
_sharing: contextvars.ContextVar[_Sharing] = contextvars.ContextVar(
    "sharing", default=contextlib.nullcontext
)


class CheckedReader(FileSystemReader):
    def __new__(cls, checkpoint: AnyPath | None = None, cache_metadata: bool = False) -> Any:
        """Megatron-Bridge asks Megatron for the reader of its other formats too."""
        if checkpoint is None or _joined(checkpoint) or _is_megatrons(checkpoint):
            return super().__new__(cls)
        return _stock_reader(checkpoint)

    def __init__(self, checkpoint: AnyPath, cache_metadata: bool = False) -> None:
        super().__init__(os.fspath(checkpoint))
        self._cache_metadata = cache_metadata
        _warn_of_other_class()
        self._open(checkpoint)

    def reset(self, checkpoint_id: AnyPath | None = None) -> None:
        super().reset(checkpoint_id)
        if checkpoint_id:
            self._open(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        if patched_reader.reads_index_itself():
            return super().read_metadata(*args, **kwargs)
        saved = getattr(self._index, "storage_meta", None)
        self._index.storage_meta = copy.copy(saved) or StorageMeta()
        self._index.storage_meta.load_id = self.load_id
        return self._index

    def read_data(self, plan: Any, planner: Any) -> "torch.futures.Future[None]":
        with sharing_errors(), self._context.explained():
            self._read(plan, planner)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _open(self, checkpoint: AnyPath) -> None:
        """Now, since torch would take an error in `read_metadata` for a file that is absent."""
        try:
            self._context = _joined(checkpoint) or LoadContext(checkpoint)
            with self._context.explained():
                self._context.stored.cache_index = self._cache_metadata
                self._index = copy.copy(self._context.stored.index)
        except CheckpointFixError as error:
            raise as_torchs(error, error) from error.__cause__

    def _read(self, plan: Any, planner: Any) -> None:
        stored, watch = self._context.stored, self._context.watch
        known = self.storage_data or stored.index.storage_data
        keys = [request.storage_index for request in plan.items]
        places = {key: known[key] for key in keys if key in known}
        # Also those that have no item in the plan, since their chunk may have moved away.
        stored.check_chunks({*getattr(planner, "state_dict", ()), *(key.fqn for key in keys)})
        watch.note({str(place.relative_path) for place in places.values()})
        if not patched_reader.reads_data_itself(planner, places):
            place, peek = functools.partial(_place, planner), patched_reader.peek_for(planner)
            read_items(stored, plan.items, planner, place, peek)
            self._context.require_one_save()
            return
        patched_reader.verify_items(stored, places)
        theirs = planner.load_bytes if patched_reader.loads_objects_itself(planner) else None
        load_bytes = functools.partial(_load_bytes, planner, theirs, stored.folder)
        with patched_reader.loading_bytes_with(planner, load_bytes):
            super().read_data(plan, planner).wait()
        if watch.has_changed(opening_all=True):  # The sidecar does not vouch for this reading.
            raise watch.changed_error()


@contextlib.contextmanager
def load_begun(
    checkpoint: AnyPath, strategy: Any, validating: bool, group: Any = None
) -> Iterator[None]:
    """Around the read of the common state."""
    _begun.set(None)
    _report_end.set(functools.partial(report.Timer("load", "torch_dist").finish, checkpoint))
    if not is_local(checkpoint):
        yield
        return
    remembered.hold(checkpoint)
    try:
        with errors_shared_for(strategy, validating, group):
            context = LoadContext(checkpoint)
            context.begin_load()
            with _setting(_current, context):
                yield
    except BaseException:
        remembered.release()
        raise
    _begun.set(context)


def begun_context() -> LoadContext | None:
    """That of the load whose common state has been read. An object store has none."""
    return _begun.get()


def load_continued() -> contextlib.AbstractContextManager[None]:
    return _setting(_current, _begun.get())


@contextlib.contextmanager
def refusals_shared(strategy: Any, validating: bool, group: Any = None) -> Iterator[None]:
    """Ranks read different items. Where they load together, what one refuses they all do."""
    try:
        with load_continued(), _setting(_sharing, _sharing_for(strategy, validating, group)):
            yield
        if report_end := _report_end.get():
            report_end()
    except CheckpointException as wrapped:
        for error, _ in wrapped.failures.values():
            if isinstance(error, CheckpointFixError):
                raise typed_like(error, wrapped) from error.__cause__
        raise
    finally:
        _begun.set(None)
        _report_end.set(None)
        remembered.release()


def errors_shared_for(
    strategy: Any, validating: bool, group: Any
) -> contextlib.AbstractContextManager[None]:
    """A collective of the ranks that load together."""
    return _sharing_for(strategy, validating, group)()


def sharing_errors() -> contextlib.AbstractContextManager[None]:
    """Likewise, within `refusals_shared`."""
    return _sharing.get()()


def folder_being_loaded() -> str | None:
    return context.given if (context := _current.get()) else None


def refuse_damaged_config(checkpoint: AnyPath) -> None:
    if is_local(checkpoint) and os.path.exists(os.path.join(checkpoint, CONFIG)):
        watch = Watch(checkpoint)
        watch.note([CONFIG, SIDECAR])
        with explained(watch.path):
            try:
                check_config(watch.path)
            except Damaged:
                if not watch.has_changed(opening_all=True):
                    raise
                finish_save_once(checkpoint)  # No other rank would hear of a refusal here.


def read_common_file(checkpoint: AnyPath) -> Any:
    context = _for_common_state(checkpoint)
    with context.explained():
        path = context.stored.folder / COMMON
        if not path.exists():
            raise typed_like(Damaged(f"Common file {path} does not exist"), megatrons_error())
        if _is_in_old_format(context.stored):
            return read_torch_file(path)
        with context.stored.archive(COMMON) as archive:
            return load_archive(archive)


def read_common_item(checkpoint: AnyPath, key: str, cache_metadata: bool = False) -> Any:
    context = _for_common_state(checkpoint)
    stored, wanted = context.stored, MetadataIndex(key)
    stored.cache_index = cache_metadata
    try:
        with context.explained():
            if (place := stored.index.storage_data.get(wanted)) is None:
                folder = stored.folder
                raise Damaged(f"{folder / COMMON} is missing, and {folder / INDEX} has no {key}")
            context.watch.note([str(place.relative_path)])
            (values,) = [_load_object(key, item) for _, item in stored.items([wanted])]
    except CheckpointFixError as error:
        raise as_torchs(error) from error.__cause__
    return values[0]


def _for_common_state(checkpoint: AnyPath) -> LoadContext:
    context = _joined(checkpoint) or LoadContext(checkpoint)
    if context.stored.lacks_sidecar:
        path = context.stored.folder / SIDECAR
        warn(f"{path} is missing, so a file from another save would not be noticed", kinds.STORAGE)
    return context


def _joined(checkpoint: AnyPath) -> LoadContext | None:
    """That of the load under way, if it is of this folder."""
    context = _current.get() or _begun.get()
    if not (context and context.given == os.path.abspath(checkpoint)):
        return None
    # Between its steps, there is no telling it from a load that has failed long ago.
    return context if _current.get() or not context.watch.has_changed() else None


def _sharing_for(strategy: Any, validating: bool, group: Any) -> _Sharing:
    if (recovering := attempt.current()) and size(group) == size():
        return recovering.failing_together
    if validating:
        return functools.partial(failing_together, group)
    if hasattr(strategy, "parallelization_group"):
        return functools.partial(failing_together, strategy.parallelization_group)
    return contextlib.nullcontext


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def as_torchs(error: CheckpointFixError, *others: object) -> CheckpointFixError:
    """torch raises this for whatever fails in its `load`."""
    failures: Any = {rank(): (error, traceback.StackSummary())}
    return typed_like(error, CheckpointException("", failures), *others)


def _is_megatrons(checkpoint: AnyPath) -> bool:
    if not (is_local(checkpoint) and os.path.isfile(Path(checkpoint, CONFIG))):
        return False
    try:
        return "sharded_backend" in json.loads(remembered.config(Path(checkpoint)) or b"")
    except (OSError, ValueError, TypeError, RecursionError):  # Damage must not end the checks.
        return True


def _stock_reader(checkpoint: AnyPath) -> Any:
    strategy = sys.modules.get(TORCH_STRATEGY)
    feature = getattr(strategy, "MultiStorageClientFeature", None)
    if feature and feature.is_enabled():
        reader = feature.import_package().torch.MultiStorageFileSystemReader
        return reader(checkpoint, thread_count=2)
    return getattr(strategy, "FileSystemReader", FileSystemReader)(checkpoint)


def _warn_of_other_class() -> None:
    for name in ("FileSystemReader", "CachedMetadataFileSystemReader"):
        found = getattr(sys.modules.get(TORCH_STRATEGY), name, FileSystemReader)
        home = getattr(found, "__module__", "")
        if found and not home.startswith(("torch.", "megatron.core.", "nvidia_resiliency_ext.")):
            _warn_once(f"{found!r} has replaced Megatron's {name}, but is not used for torch_dist")


@functools.cache
def _warn_once(problem: str) -> None:
    warn(f"{problem}. {way_to_stock(FIX)}", kinds.FIXES)


def _is_in_old_format(stored: IndexedFolder) -> bool:
    """That has no checksums, so no sidecar lists it."""
    if stored.sidecar and COMMON in stored.sidecar.files:
        return False
    with open_file(stored.folder / COMMON) as file:
        return is_old_format(file)


def _load_object(key: str, archive: Archive) -> Any:
    value = load_archive(archive, to_cpu=False, placeholders=key == COMMON_KEY)
    if "_extra_state" in key and (names := untrusted(names_in_extra_state(value))):
        raise refusal(archive.name, names)
    return value


def _place(planner: Any, request: Any, archive: Archive) -> None:
    """In place of torch's `load_bytes`, which unpickles without restriction."""
    key, value = request.dest_index.fqn, _load_object(request.storage_index.fqn, archive)
    if planner.flatten_state_dict:
        set_element(planner.original_state_dict, planner.mappings[key], value)
    else:
        planner.state_dict[key] = value


def _load_bytes(planner: Any, theirs: Any, folder: Path, request: Any, value: io.BytesIO) -> None:
    archive = whole_archive(value, f"{request.storage_index.fqn} in {folder}")
    if not theirs:
        _place(planner, request, archive)
        return
    _load_object(request.storage_index.fqn, archive)  # Only to refuse what is not trusted.
    value.seek(0)
    theirs(request, value)
