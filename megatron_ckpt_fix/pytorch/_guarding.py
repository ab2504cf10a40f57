"""The guard's ends in a plain PyTorch job. It compares at the end of the load."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._activation import is_enabled
from ..runtime import collectives, components, kinds, log, optimizer_view
from ..runtime.guard import merging
from ..runtime.guard.announcing import Evidence, gather_and_judge, origin_of
from ..runtime.guard.optimizer_state import ParameterState, parameter_states
from ..runtime.guard.participants import label_of
from ..runtime.guard.random_streams import live_streams
from ..runtime.guard.saving import store_record
from ..runtime.guard.snapshot import Snapshot
from ..runtime.guard.verdict import Intent
from ..runtime.paths import COMMON
from ..runtime.trees import leaves
from ..runtime.wording import some_of
from ._job import Job
from ._names import unwrapped_name
from ._optimizers import FLAGS
from ._owners import Owned
from ._rank_state import STREAMS
from ._shards import box_of, local


def record_fingerprints(job: Job, folder: Path) -> None:
    if is_enabled("guard") and (
        snapshots := collectives.gather_to_rank_0(_snapshot_of(job, ()).as_plain())
    ):
        record = merging.merge(snapshots)
        store_record(folder, folder / COMMON, record)
        weights = record["tensors"].get(components.WEIGHTS, {})
        if uneven := [name for name, entry in weights.items() if entry[2:]]:
            log.log_warning(
                f"the ranks' copies differ, and only one is saved: {some_of(uneven)}", kinds.STATE
            )


def verify(
    job: Job, folder: Path, changed: Collection[str], has_streams: bool, saved_data: bool
) -> None:
    if is_enabled("guard"):
        intent = Intent(bool(job.optimizers), bool(job.schedulers), has_streams, overrides=False)
        snapshot = _snapshot_of(job, changed)
        if saved_data and job.optimizers and job.data is None:
            snapshot.leave_out("data position", "not loaded")
        origin = origin_of(folder, label_of([job.model]))
        gather_and_judge([Evidence(origin, snapshot, intent)])


def _snapshot_of(job: Job, changed: Collection[str]) -> Snapshot:
    snapshot = Snapshot([], {})
    for name in changed:
        snapshot.leave_out(name, "kept or grown")
    if job.helpers:
        _add_owned(snapshot, job, changed)
    with snapshot.reading():
        for key, tensor in optimizer_view.weights_of([job.model]).items():
            if (name := unwrapped_name(job.model, key)) in changed:
                continue
            if name in job.buffers:  # Each rank may have its own.
                _add(snapshot, components.BUFFERS, name, tensor, isinstance(tensor, DTensor))
            elif not job.helpers:
                _add(snapshot, components.WEIGHTS, name, tensor)
        for state in parameter_states([] if job.helpers else job.optimizers, job.names):
            if state.name not in changed:
                _add_state(snapshot, state)
        for number, scheduler in enumerate(job.schedulers):
            settings = optimizer_view.plain(_flattened(scheduler.state_dict()))
            snapshot.add_fact(
                components.SCHEDULER, settings, f"number {number + 1}" if number else ""
            )
        if job.scaler is not None:
            snapshot.add_fact(components.LOSS_SCALE, optimizer_view.plain(job.scaler.state_dict()))
        snapshot.random = {name: [each] for name, each in live_streams().items() if name in STREAMS}
    return snapshot


def _add_state(snapshot: Snapshot, state: ParameterState) -> None:
    name, _, slot = state
    for component, suffix, tensor in state.tensors():
        if component != components.MASTERS:  # Here those are the weights themselves.
            box = box_of(slot.param if tensor is None else tensor)
            part = None if tensor is None else local(tensor)
            snapshot.add_tensor(component, name + suffix, part, box)
    snapshot.add_fact(components.STEPS, {"step": slot.step}, name)
    snapshot.add_fact(components.RATES, slot.rates, name)
    snapshot.add_fact(components.SETTINGS, _without_flags(slot.settings), name)


def _add_owned(snapshot: Snapshot, job: Job, changed: Collection[str]) -> None:
    """What the helpers fetch from the owners. Not under `reading`, since they are collectives."""
    owned = Owned(job.model, job.helpers)
    weights = owned.weights(on_every_rank=False)
    state = owned.state(job.optimizers[0], on_every_rank=False) if job.optimizers else {}
    if collectives.rank() != 0:
        return
    with snapshot.reading():
        for name in weights.keys() - job.buffers - set(changed):
            _add(snapshot, components.WEIGHTS, name, weights[name])
        for number, group in enumerate(state.pop("param_groups", ())):
            settings = _without_flags(optimizer_view.plain(group))
            snapshot.add_fact(components.SETTINGS, settings, f"group {number}")
        for path, leaf in _flattened(state).items():
            if any(f".{name}." in f".{path}" for name in changed):
                continue
            if isinstance(leaf, torch.Tensor):
                _add(snapshot, components.OTHER_STATE, path, leaf)
            else:
                snapshot.add_fact(components.STEPS, optimizer_view.plain({"value": leaf}), path)


def _add(
    snapshot: Snapshot, component: str, name: str, tensor: Any, is_placed: bool = True
) -> None:
    snapshot.add_tensor(component, name, local(tensor), box_of(tensor), is_placed)


def _flattened(state: Any) -> dict[str, Any]:
    return {".".join(map(str, path)).lstrip("."): leaf for path, leaf in leaves(state)}


def _without_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k not in (*FLAGS, "params", "param_names")}
