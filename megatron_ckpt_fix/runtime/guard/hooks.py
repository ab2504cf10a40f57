"""What the guard's edits of Megatron call, at a save and at a load."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..joint_save import ending_of, with_folder
from ..parcels import Delivery as Parcels
from ..paths import INDEX, AnyPath, is_local
from . import loading, merging, participants, saving
from .announcing import Reader, origin_of
from .contents import Contents
from .loop_progress import is_loop_loading
from .packing import pack
from .requests import Delivery, Requests
from .resume import Load


class GuardedSave:
    """Every rank makes one before anything is written, and finishes it once the index is."""

    def __init__(self, state: Any, folder: AnyPath, models: Any = None) -> None:
        self._folder = folder
        self._snapshot = saving.fingerprint(state, models) if is_local(folder) else None
        with_folder(folder, self._note_folder)

    def finish(self, witness: AnyPath = INDEX) -> None:
        def store(parcels: list[Parcels]) -> None:
            folder = Path(self._folder)
            saving.store_record(folder, folder / witness, merging.merge(parcels).record)

        if self._snapshot is not None:
            with ending_of(self._folder) as ending:
                ending.send(pack(self._snapshot), store)

    def _note_folder(self, folder: AnyPath) -> None:
        self._folder = folder


class GuardedLoad:
    """Made from the template, and finished with what was loaded."""

    def __init__(self, template: Any, folder: AnyPath, validating: bool, group: Any = None) -> None:
        self._folder = folder
        self._contents = Contents(template) if dist.is_initialized() else None
        if self._contents and not self._contents.has_optimizer:
            self._contents.remember_weights()
        self._requests = Requests(template)
        # Waiting for a rank that is not loading would hang the job.
        self.is_on_all_ranks = self._contents is not None and (
            dist.get_world_size() == 1
            or (group in (None, dist.group.WORLD) and (validating or is_loop_loading()))
        )

    def finish(self, loaded: Any, read: Reader | None = None) -> None:
        """Rank 0 calls `read` for a record that is not in the checkpoint's folder."""
        if not (contents := self._contents):
            return
        origin = origin_of(self._folder, participants.label_of(contents.models), read)
        if self.is_on_all_ranks:
            loading.follow(loading.describe_load(origin, contents, self._requests, loaded), loaded)
        else:
            loading.stand_back(origin, contents)


def guard_legacy_save(file: AnyPath, models: list[torch.nn.Module]) -> None:
    """For Megatron-LM's `torch` format, once this rank's file is written."""
    if dist.is_initialized() and is_local(file):
        path = Path(file).absolute()
        GuardedSave({}, path.parents[1], models).finish(path)


def guard_legacy_load(file: AnyPath, models: Any, optimizer: bool, streams: bool) -> None:
    if dist.is_initialized():
        folder = Path(file).absolute().parents[1] if is_local(file) else file
        origin = origin_of(folder, participants.label_of(models))
        contents = Contents({}, models)
        if not optimizer:
            contents.remember_weights()
        loading.follow(Load(origin, contents, optimizer, streams, None, Delivery(set(), [])))
