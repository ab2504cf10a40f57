"""The guard's ends in a plain PyTorch job. It compares at the end of the load."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._activation import is_enabled
from ..runtime import collectives, components, log, optimizer_view
from ..runtime.guard import record_file
from ..runtime.guard.hooks import store_record
from ..runtime.guard.random_streams import live_streams
from ..runtime.guard.resume import gather_and_judge, read_record
from ..runtime.guard.snapshot import Snapshot
from ..runtime.guard.verdict import Intent
from ..runtime.paths import COMMON
from ._job import Job
from ._names import some, unwrapped_name
from ._optimizers import FLAGS
from ._owners import Owned, leaves_of
from ._rank_state import STREAMS
from ._shards import box_of, local


def record_fingerprints(job: Job, folder: Path) -> None:
    if is_enabled("guard") and (
        shares := collectives.gather_to_rank_0(_share_of(job, ()).as_plain())
    ):
        record = record_file.merge(shares)
        store_record(folder, folder / COMMON, record)
        weights = record["tensors"].get(components.WEIGHTS, {})
        if uneven := [name for name, entry in weights.items() if entry[2:]]:
            log.log_warning(f"the ranks' copies differ, and only one is saved: {some(uneven)}")


def verify(
    job: Job, folder: Path, changed: Collection[str], has_streams: bool, saved_data: bool
) -> None:
    if is_enabled("guard"):
        intent = Intent(bool(job.optimizers), bool(job.schedulers), has_streams, overrides=False)
        share = _share_of(job, changed)
        if saved_data and job.optimizers and job.data is None:
            share.leave_out("data position", "not loaded")
        gather_and_judge(share, intent, *read_record(folder))


def _share_of(job: Job, changed: Collection[str]) -> Snapshot:
    share = Snapshot([], {})
    for name in changed:
        share.leave_out(name, "kept or grown")
    if job.helpers:
        _add_owned(share, job, changed)
    with share.reading():
        for key, tensor in optimizer_view.weights_of([job.model]).items():
            if (name := unwrapped_name(job.model, key)) in changed:
                continue
            if name in job.buffers:  # Each rank may have its own.
                _add(share, components.BUFFERS, name, tensor, isinstance(tensor, DTensor))
            elif not job.helpers:
                _add(share, components.WEIGHTS, name, tensor)
        for optimizer in () if job.helpers else job.optimizers:
            for slot in optimizer_view.slots_of(optimizer):
                if (name := job.names[id(slot.param)]) not in changed:
                    _add_slot(share, name, slot)
        for number, scheduler in enumerate(job.schedulers):
            settings = optimizer_view.plain(dict(leaves_of(scheduler.state_dict())))
            share.add_fact(components.SCHEDULER, settings, f"number {number + 1}" * bool(number))
        if job.scaler is not None:
            share.add_fact(components.LOSS_SCALE, optimizer_view.plain(job.scaler.state_dict()))
        share.random = {name: [each] for name, each in live_streams().items() if name in STREAMS}
    return share


def _add_slot(share: Snapshot, name: str, slot: optimizer_view.Slot) -> None:
    for component, kind, tensor in slot.tensors():
        if component != components.MASTERS:  # Here those are the weights themselves.
            box = box_of(slot.param if tensor is None else tensor)
            part = None if tensor is None else local(tensor)
            share.add_tensor(component, f"{name} {kind}".rstrip(), part, box)
    share.add_fact(components.STEPS, {"step": slot.step}, name)
    share.add_fact(components.RATES, slot.rates, name)
    share.add_fact(components.SETTINGS, _without_flags(slot.settings), name)


def _add_owned(share: Snapshot, job: Job, changed: Collection[str]) -> None:
    """What the helpers fetch from the owners. Not under `reading`, since they are collectives."""
    owned = Owned(job.model, job.helpers)
    weights = owned.weights(on_every_rank=False)
    state = owned.state(job.optimizers[0], on_every_rank=False) if job.optimizers else {}
    if collectives.rank() != 0:
        return
    with share.reading():
        for name in weights.keys() - job.buffers - set(changed):
            _add(share, components.WEIGHTS, name, weights[name])
        for number, group in enumerate(state.pop("param_groups", ())):
            settings = _without_flags(optimizer_view.plain(group))
            share.add_fact(components.SETTINGS, settings, f"group {number}")
        for path, leaf in leaves_of(state):
            if any(f".{name}." in f".{path}" for name in changed):
                continue
            if isinstance(leaf, torch.Tensor):
                _add(share, components.OTHER_STATE, path, leaf)
            else:
                share.add_fact(components.STEPS, optimizer_view.plain({"value": leaf}), path)


def _add(share: Snapshot, component: str, name: str, tensor: Any, is_placed: bool = True) -> None:
    share.add_tensor(component, name, local(tensor), box_of(tensor), is_placed)


def _without_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k not in (*FLAGS, "params", "param_names")}
