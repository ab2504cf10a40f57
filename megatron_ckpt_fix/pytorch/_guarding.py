"""The guard's ends in a plain PyTorch job. It compares at the end of the load."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._activation import is_enabled
from ..runtime import collectives, components, kinds, log, optimizer_view
from ..runtime.guard import merging
from ..runtime.guard.announcing import Evidence, origin_of, reduce_and_judge
from ..runtime.guard.optimizer_state import ParameterState, parameter_states
from ..runtime.guard.packing import pack
from ..runtime.guard.participants import label_of
from ..runtime.guard.random_streams import live_streams
from ..runtime.guard.saving import store_record
from ..runtime.guard.snapshot import Snapshot
from ..runtime.guard.verdict import Intent
from ..runtime.joint_save import ending_of, staging_of
from ..runtime.parcels import Delivery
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
    staging = Path(staging_of(folder))

    def store(deliveries: list[Delivery]) -> None:
        record = merging.merge(deliveries).record
        store_record(staging, staging / COMMON, record)
        weights = record["tensors"].get(components.WEIGHTS, {})
        if uneven := [name for name, entry in weights.items() if entry[2:]]:
            log.log_warning(
                f"the ranks' copies differ, and only one is saved: {some_of(uneven)}", kinds.STATE
            )

    if is_enabled("guard"):
        with ending_of(folder) as ending:
            ending.send(pack(_snapshot_of(job, ()).as_plain()), store)


def verify(
    job: Job, folder: Path, changed: Collection[str], has_streams: bool, saved_data: bool
) -> None:
    if is_enabled("guard"):
        intent = Intent(bool(job.optimizers), bool(job.schedulers), has_streams, overrides=False)
        snapshot = _snapshot_of(job, changed)
        if saved_data and job.optimizers and job.data is None:
            snapshot.leave_out("data position", "not loaded")
        origin = origin_of(folder, label_of([job.model]))
        reduce_and_judge([Evidence(origin, snapshot, intent)])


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
            _add(snapshot, component, name + suffix, tensor, like=slot.param)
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
    snapshot: Snapshot,
    component: str,
    name: str,
    tensor: Any,
    is_placed: bool = True,
    like: Any = None,
) -> None:
    """A tensor that is None stands for zeros, which are laid out `like` another."""
    like, part = (like, None) if tensor is None else (tensor, local(tensor))
    if isinstance(like, DTensor):
        holder = _first_of_copy(like.device_mesh, like.placements)
        snapshot.add_share(component, name, part, box_of(like), holder)
    else:
        snapshot.add_tensor(component, name, part, box_of(like), is_placed)


@functools.lru_cache(maxsize=16)
def _first_of_copy(mesh: Any, placements: tuple[Any, ...]) -> int:
    """The first of the ranks that hold one whole copy between them, this one included."""
    if (coordinate := mesh.get_coordinate()) is None:
        return collectives.rank()
    pairs = zip(coordinate, placements, strict=True)
    first = tuple(at if each.is_replicate() or each.is_partial() else 0 for at, each in pairs)
    return int(mesh.mesh[first])


def _flattened(state: Any) -> dict[str, Any]:
    return {".".join(map(str, path)).lstrip("."): leaf for path, leaf in leaves(state)}


def _without_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k not in (*FLAGS, "params", "param_names")}
