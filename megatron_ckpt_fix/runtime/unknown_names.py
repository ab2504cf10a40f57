"""Finds everything that a load would refuse: in a checkpoint, or in a state about to be saved."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .errors import CheckpointFixError
from .pickle_scan import UNSEEN, names_in
from .ranks import failing_together, findings
from .report import warn
from .stored import Stored
from .trust import Untrusted, complaint, opted_out, untrusted
from .unpickling import extra_states, load_archive, names_in_extra_state

_warned: set[str] = set()


def untrusted_in(folder: Path) -> set[str]:
    """This only completes a refusal, so it leaves out what cannot be read."""
    stored, names = Stored(folder), set()
    with contextlib.suppress(CheckpointFixError), stored.common() as archive:
        names |= names_in(archive.read("data.pkl"))
    with contextlib.suppress(CheckpointFixError):
        for key, archive in stored.items(k for k in stored.index.storage_data if k.offset is None):
            names |= names_in(archive.read("data.pkl"))
            if "_extra_state" in key.fqn:
                with contextlib.suppress(Untrusted):
                    names |= names_in_extra_state(load_archive(archive))
    return untrusted(names) - {UNSEEN}


def warn_of_untrusted(sharded: Any, common: Any) -> None:
    """Every rank calls this."""
    objects = [leaf for leaf in _leaves(sharded) if hasattr(leaf, "unique_key") and _is_main(leaf)]
    with failing_together():
        values = [common if dist.get_rank() == 0 else None, *(each.data for each in objects)]
        names = _untrusted_in_state(values, [o.data for o in objects if "_extra_state" in o.key])
    _warn_once(set().union(*findings(names - _warned)))


def warn_of_untrusted_in_file(state: Any) -> None:
    """For the legacy format, which only some ranks write."""
    _warn_once(_untrusted_in_state(state, extra_states(state)) - _warned)


def _warn_once(names: set[str]) -> None:
    if names:
        warn(f"a load will refuse this checkpoint, since it {complaint(names)}")
        _warned.update(names)


class _WithoutStorages(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        return "storage" if torch.is_storage(value) else None


def _untrusted_in_state(state: Any, nested: list[Any]) -> set[str]:
    if opted_out():
        return set()
    file = io.BytesIO()
    _WithoutStorages(file, torch.serialization.DEFAULT_PROTOCOL).dump(state)
    return untrusted(names_in(file.getvalue()) | names_in_extra_state(nested))


def _is_main(shard: Any) -> bool:
    return (
        not any(shard.replica_id) if isinstance(shard.replica_id, tuple) else not shard.replica_id
    )


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree
