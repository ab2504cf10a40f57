"""What a path holds: a checkpoint of ours, another program's folder, or one file of weights."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ..runtime import collectives, kinds
from ..runtime.disk import pytorch_format
from ..runtime.disk.checked_files import check_config, open_file
from ..runtime.disk.index import check_files
from ..runtime.disk.overwrites import Watch
from ..runtime.disk.pytorch_format import FULL, SHARDED, WEIGHTS, read_manifest
from ..runtime.disk.torch_zip import Archive, is_old_format, whole_archive
from ..runtime.errors import CheckpointFixError, Damaged
from ..runtime.log import warn
from ..runtime.paths import COMMON, CONFIG, INDEX, SIDECAR, STAGING, AnyPath, is_local
from ..runtime.storage.indexed_folder import IndexedFolder
from ..runtime.storage.interrupted_saves import finish_save_once, journal_in
from ..runtime.storage.last_good import naming_alternative
from ..runtime.storage.safe_pickle.unpickling import load_archive
from ..runtime.storage.single_files import read_torch_file
from ..runtime.storage.tensor_reader import read_items
from ._shards import box_of, fill, window
from ._weights_file import read_weights

_COUNTERS = "global_step", "current_epoch", "seed", "world_size"
_NESTINGS = "model_state_dict", "state_dict", "model"  # Where a .pth file may have its weights.
_RANDOM_STATE = "rng_state.pt"
_WATCHED = (
    *(CONFIG, SIDECAR, INDEX, COMMON, WEIGHTS, _RANDOM_STATE),
    *(pytorch_format.SCHEDULER, pytorch_format.SCALER, pytorch_format.RUN_CONFIG),
    *pytorch_format.OPTIMIZER.values(),
    *(f"{name}.pth" for name in _COUNTERS),
)


class InShards(NamedTuple):
    """Stands for a tensor that has not been read."""

    key: str
    shape: torch.Size
    dtype: torch.dtype


Saved = torch.Tensor | InShards


class SavedState:
    """Another program's folder, in the full layout."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self.path = watch, watch.path
        self.ranks: int | None = None  # Known only if each has a state of its own.
        self.common: dict[str, Any] = {}
        self.identity = 0  # Differs between two saves of ours.

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises if the files are no longer those that were opened."""
        with self._watch.blamed():
            yield
        if self._watch.has_changed():
            raise self._watch.changed_error()

    def weights(self) -> dict[str, Any]:
        return read_weights(self.path / WEIGHTS)

    def optimizer(self) -> Any:
        found = self.read(pytorch_format.OPTIMIZER[FULL], mapped=True)
        if found is None and any(self.path.glob("optimizer_rank*.pt")):
            raise CheckpointFixError(
                f"{self.path} has FSDP1's optimizer_rank*.pt, whose flat parameters cannot be "
                "resharded. Its weights load with weights_only=True"
            )
        return found

    def rank_state(self, rank: int) -> dict[str, Any]:
        found = self.read(_RANDOM_STATE)
        return {} if found is None else {"random": found}

    def extra(self) -> dict[str, Any]:
        files = {name: self.read(f"{name}.pth") for name in _COUNTERS}
        return {name: found[name] for name, found in files.items() if found is not None}

    def config(self) -> Any:
        return None

    def read(self, name: str, mapped: bool = False) -> Any:
        """None if there is no such file."""
        return _read_torch(self.path / name, mapped) if (self.path / name).exists() else None

    def fill(self, pairs: list[tuple[torch.Tensor, Any]]) -> None:
        """Copies, so that no live tensor shares memory with a file or with another."""
        for target, saved in pairs:
            fill(target, saved)


class _OneFile(SavedState):
    def weights(self) -> dict[str, Any]:
        with open_file(self.path) as file:  # In a hub's cache, a link leads to a bare hash.
            starts_with_json = file.read(9)[8:] == b"{"
        if starts_with_json or self.path.suffix == ".safetensors":
            return read_weights(self.path)
        found = _read_torch(self.path, mapped=True)
        if isinstance(found, dict):
            found = next((found[k] for k in _NESTINGS if isinstance(found.get(k), dict)), found)
        if not isinstance(found, dict):
            raise CheckpointFixError(f"{self.path} holds no state dict")
        return found

    def read(self, name: str, mapped: bool = False) -> Any:
        return None


class _Ours(SavedState):
    def __init__(self, watch: Watch, manifest: pytorch_format.Manifest) -> None:
        super().__init__(watch)
        folder = self.path
        check_config(folder)
        self._manifest, self._stored, self.ranks = manifest, IndexedFolder(folder), manifest.ranks
        if self._stored.lacks_sidecar:
            warn(
                f"{folder / SIDECAR} is missing, so a file from another save would not be noticed",
                kinds.STORAGE,
            )
            watch.note_shards(collectives.rank(), collectives.size())
        watch.note([pytorch_format.rank_file(collectives.rank())])
        if self._stored.sidecar:
            self.identity = self._stored.sidecar.checksum
        self.common = self.read(COMMON)

    def weights(self) -> dict[str, Any]:
        if self._manifest.layout == SHARDED:
            start = pytorch_format.weight_key("")
            found = {k[len(start) :]: v for k, v in self._shards.items() if k.startswith(start)}
            return found | dict(self.common["model"])
        open_file(self.path / WEIGHTS).close()
        if self._stored.sidecar:
            self._stored.sidecar.check_file(WEIGHTS)
        return super().weights() | dict(self.common["model"])

    def optimizer(self) -> Any:
        found = self.read(pytorch_format.OPTIMIZER[self._manifest.layout], mapped=True)
        for name, entries in found["state"].items() if found and self._shards else ():
            for kind, value in entries.items():
                entries[kind] = self._shards.get(pytorch_format.state_key(name, kind), value)
        return found

    def rank_state(self, rank: int) -> dict[str, Any]:
        return dict(self.read(pytorch_format.rank_file(rank)))

    def extra(self) -> dict[str, Any]:
        return dict(self.common["extra"])

    def config(self) -> Any:
        if pytorch_format.RUN_CONFIG not in self._manifest.files:
            return None
        with open_file(self.path / pytorch_format.RUN_CONFIG) as file:
            try:
                return json.load(file)
            except (ValueError, RecursionError) as error:
                raise Damaged(f"{file.name} is damaged ({error!r})") from None

    def read(self, name: str, mapped: bool = False) -> Any:
        if name not in self._manifest.files:
            return None
        with self._stored.archive(name) as archive:
            return _load(archive, mapped)

    def fill(self, pairs: list[tuple[torch.Tensor, Any]]) -> None:
        if self._manifest.layout == FULL:
            return super().fill(pairs)
        index = self._stored.index.state_dict_metadata
        items: list[Any] = []
        for number, (target, saved) in enumerate(pairs):
            _, offsets, sizes = box_of(target)
            chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            for item in create_read_items_for_chunk_list(saved.key, index[saved.key], [chunk]):
                if all(item.lengths):
                    items.append(_Request(number, **vars(item)))
        places = self._stored.index.storage_data
        self._watch.note({places[item.storage_index].relative_path for item in items})
        with naming_alternative(self.path.parent, self.path, fix=None):
            targets = _Targets(pairs)
            read_items(self._stored, items, targets, peek=targets.resolve_tensor)

    @functools.cached_property
    def _shards(self) -> dict[str, InShards]:
        if self._manifest.layout == FULL:
            return {}
        index = self._stored.index
        self._stored.check_chunks(index.state_dict_metadata)
        if collectives.rank() == 0:
            check_files(index, self.path)
        entries = index.state_dict_metadata.items()
        return {key: InShards(key, entry.size, entry.properties.dtype) for key, entry in entries}


class _Request:
    """One of torch's read items, and the number of the tensor that it is for."""

    def __init__(self, number: int, **item: Any) -> None:
        vars(self).update(item, number=number)


class _Targets(NamedTuple):
    """The reader's `TensorTargets`. torch's planner cannot fill a larger tensor."""

    pairs: list[tuple[torch.Tensor, Any]]

    def resolve_tensor(self, request: Any) -> torch.Tensor:
        return window(self.pairs[request.number][0], request.dest_offsets, request.lengths)

    def commit_tensor(self, request: Any, tensor: torch.Tensor) -> None:
        pass


def open_saved_state(given: AnyPath) -> SavedState:
    if not is_local(given):
        raise CheckpointFixError(f"{str(given)!r} is not a path on a file system")
    watch = Watch(os.path.expanduser(given))
    path = watch.path
    if path.is_file():
        watch.note([""])
        return _OneFile(watch)
    if not path.is_dir():
        raise CheckpointFixError(f"{given} does not exist")
    finish_save_once(path)
    watch.note(_WATCHED)
    with watch.blamed():
        return _open_folder(watch)


def _open_folder(watch: Watch) -> SavedState:
    path = watch.path
    if journal_in(path):  # A save has begun to move its files into place.
        raise watch.changed_error()
    if manifest := read_manifest(path):
        return _Ours(watch, manifest)
    if (path / SIDECAR).exists() and (path / pytorch_format.rank_file(0)).exists():
        raise Damaged(f"{path / CONFIG} is damaged or missing")
    if (path / WEIGHTS).exists():
        return SavedState(watch)
    raise CheckpointFixError(f"{path} {_why_unreadable(path)}")


def _why_unreadable(folder: Path) -> str:
    if any(folder.glob("model_rank*.pt")):
        return (
            "has FSDP1's model_rank*.pt, which only a job of the same layout under FSDP1 can read. "
            f"Have such a job write one {WEIGHTS}"
        )
    if any(folder.glob(f"{STAGING}*")):
        return "is an unfinished save"
    if (folder / INDEX).exists():
        return "was saved by Megatron or by torch.distributed.checkpoint itself: load it with that"
    return f"is not a checkpoint: it has neither {CONFIG} nor {WEIGHTS}"


def _read_torch(path: Path, mapped: bool) -> Any:
    with open_file(path) as file:
        if is_old_format(file):
            return read_torch_file(path)
        return _load(whole_archive(file), mapped)


def _load(archive: Archive, mapped: bool) -> Any:
    """If it is mapped, a rank reads only what it copies, and its share of the checking."""
    if mapped:
        archive.verify(list(archive.records)[collectives.rank() :: collectives.size()])
    return load_archive(archive, mapped=mapped, placeholders=False)
