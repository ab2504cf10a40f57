"""Finds what a load would refuse or replace: in a checkpoint, or in a state about to be saved."""

import contextlib
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import kinds
from ..collectives import all_gather_nonempty, failing_together
from ..disk import legacy_saves
from ..disk.pickle_scan import UNSEEN, names_in
from ..disk.torch_zip import Archive
from ..errors import CheckpointFixError
from ..joint_save import all_reduce_and_ask
from ..log import log_warning, warn
from ..once import once_for_the_job, state_of
from ..paths import COMMON, COMMON_KEY
from ..trees import OF_MEGATRON, leaves
from .indexed_folder import IndexedFolder
from .safe_pickle.trust import Untrusted, complaint, opted_out, untrusted
from .safe_pickle.unpickling import (
    Unpickler,
    extra_states,
    load_quietly,
    names_in_extra_state,
    typed,
)

_REFUSED = "a load will refuse this checkpoint"
_REPLACED = "a load will put placeholders among this checkpoint's arguments and configs"
_Forecast = tuple[str, str]  # One of those two, and a name.

_warned: set[_Forecast] = set()


def untrusted_in(folder: Path) -> set[str]:
    """This only completes a refusal, so it leaves out what cannot be read."""
    return set(once_for_the_job(f"untrusted {state_of(folder)}", lambda: _refused_of_all(folder)))


def warn_of_untrusted(sharded: Any, common: Any) -> None:
    """Every rank calls this."""
    entries = (leaf for _, leaf in leaves(sharded, OF_MEGATRON))
    objects = [each for each in entries if hasattr(each, "unique_key") and _is_main(each)]
    found, error = set(), None
    try:
        nested = [each.data for each in objects if "_extra_state" in each.key]
        found = _foreseen([each.data for each in objects], nested, placeholders=False)
        if dist.get_rank() == 0:
            found |= _foreseen(common, [], placeholders=True)
    except Exception as failure:
        error = failure

    def tell(_: int, has_news: int) -> None:
        if has_news:
            with failing_together():
                if error:
                    raise error
            _warn_once(set().union(*all_gather_nonempty(found - _warned)))

    all_reduce_and_ask(bool(error or found - _warned), tell)


def warn_of_untrusted_in_file(state: Any) -> None:
    """For the legacy format. It never raises, since only some ranks write and so call it."""
    legacy_saves.note_start()
    warn_of_untrusted_state(state, log_warning)


def warn_of_untrusted_state(state: Any, say: Callable[[str, str], None] = warn) -> None:
    _warn_once(_foreseen(state, extra_states(state), placeholders=True) - _warned, say)


def _refused_of_all(folder: Path) -> list[str]:
    stored, names = IndexedFolder(folder), set()
    with contextlib.suppress(CheckpointFixError), stored.archive(COMMON) as archive:
        names |= _refused_in(archive, COMMON_KEY)
    with contextlib.suppress(CheckpointFixError):
        for key, archive in stored.items(k for k in stored.index.storage_data if k.offset is None):
            names |= _refused_in(archive, key.fqn)
    return sorted(names - {UNSEEN})


def _refused_in(archive: Archive, key: str) -> set[str]:
    is_extra = "_extra_state" in key
    if not (is_extra or untrusted(names_in(archive.read("data.pkl")))):
        return set()
    try:
        value = load_quietly(archive, placeholders=key == COMMON_KEY)
    except Untrusted as error:
        return set(error.names)
    return untrusted(names_in_extra_state(value)) if is_extra else set()


def _warn_once(found: set[_Forecast], say: Callable[[str, str], None] = warn) -> None:
    for outcome in (_REFUSED, _REPLACED):
        if names := {name for each, name in found if each == outcome}:
            say(f"{outcome}, since it {complaint(names)}", kinds.TRUST)
    _warned.update(found)


class _WithoutStorages(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.storages: list[Any] = []

    def persistent_id(self, value: object) -> int | None:
        if not torch.is_storage(value):
            return None
        self.storages.append(value)
        return len(self.storages) - 1


class _Rehearsal(Unpickler):
    """A load whose tensors are views of those that are being saved."""

    storages: list[Any]

    def persistent_load(self, number: int) -> Any:
        storage = self.storages[number]
        is_typed = isinstance(storage, torch.TypedStorage)
        memory = storage._untyped_storage if is_typed else storage
        if not memory.nbytes():  # It may have been freed, and a view would make it grow again.
            memory = torch.UntypedStorage(0)
        return typed(memory, storage if is_typed else torch.UntypedStorage, None)


def _foreseen(state: Any, nested: list[Any], placeholders: bool) -> set[_Forecast]:
    if opted_out():
        return set()
    file = io.BytesIO()
    pickler = _WithoutStorages(file)
    pickler.dump(state)
    refused, replaced = untrusted(names_in_extra_state(nested)), set()
    if names := untrusted(names_in(file.getvalue())):
        rehearsal = _Rehearsal(file.getvalue(), "the state")
        rehearsal.storages = pickler.storages
        try:
            replaced = rehearsal.read(placeholders).replaced
        except CheckpointFixError as error:  # The load would fail, which must not stop the save.
            refused |= error.names if isinstance(error, Untrusted) else names
    return {(_REFUSED, name) for name in refused} | {(_REPLACED, name) for name in replaced}


def _is_main(shard: Any) -> bool:
    return (
        not any(shard.replica_id) if isinstance(shard.replica_id, tuple) else not shard.replica_id
    )
