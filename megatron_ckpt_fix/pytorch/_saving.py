"""`save`: gathers the state, writes it into a staging folder, and commits that."""

import itertools
import os
import shutil
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.tensor import DTensor

from .._activation import is_enabled
from ..runtime import collectives, report
from ..runtime.disk import first_save, pytorch_format
from ..runtime.disk.journal import finish_interrupted_save, remove_outdated
from ..runtime.disk.pytorch_format import FULL, SHARDED, Manifest, read_manifest
from ..runtime.errors import CheckpointFixError
from ..runtime.joint_save import failing_by_the_commit, note_written, staging_of
from ..runtime.paths import COMMON, CONFIG, INDEX, AnyPath, is_local
from ..runtime.storage.leftovers import discarding_on_error
from ..runtime.storage.provenance import record_in
from ..runtime.storage.save import StagedSave
from ..runtime.storage.sealing import seal_files
from ..runtime.storage.speed.direct_writes import DirectWriter
from ..runtime.storage.unknown_names import warn_of_untrusted_state
from ..runtime.storage.written_index import watch_index
from ..runtime.trees import leaves
from ..runtime.wording import some_of
from . import _optimizers, _position, _rank_state
from ._companions import Files, companions, is_reserved
from ._guarding import record_fingerprints
from ._job import Job, all_ranks_failing_together, explained
from ._names import Prefixes, under
from ._owners import Owned
from ._shards import whole
from ._weights_file import write_weights

_OF_OTHERS = (CONFIG, INDEX, pytorch_format.WEIGHTS, pytorch_format.OPTIMIZER[FULL])


def save(
    path: AnyPath,
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    extra: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    layout: str | None = None,
    frozen: Prefixes = (),
    config: Any = None,
    files: Files = (),
    helpers: Any = None,
) -> None:
    """Saves a job into the folder `path`. Every rank calls it, between two steps.

    `optimizer` and `scheduler` may be lists. `data` is anything with a `state_dict`, for each rank.
    `layout` is "sharded", the default, or "full". The `frozen` prefixes are left out. `config` is
    stored as JSON, and `files` are copied: of a folder, its tokenizer's.
    """
    doing, timer = f"save to {path}", report.Timer("save", "pytorch")
    with all_ranks_failing_together(doing):
        job = Job(model, optimizer, scheduler, scaler, data, helpers)
        folder, layout = _local_folder(path), _chosen_layout(layout, job)
        left_out = _frozen_names(job, frozen)
        weights = {name: tensor for name, tensor in job.tensors.items() if name not in left_out}
        state = _optimizers.export(job) if job.optimizers and not job.helpers else None
        own = {} if data is None else {"data": _position.position_of(data)}
        own["random"] = _rank_state.random_state()  # Only now: a loader may just have drawn.
        shared = _shared_files(job, left_out, extra)
        along = companions(model, layout == FULL, config, files) if collectives.rank() == 0 else {}
        warn_of_untrusted_state([own, shared, state and _without_large(state)])
    _require_alike(folder, layout, weights, state)
    own["model"] = _rank_state.own_model_state(job, left_out)

    with explained(doing):
        older = collectives.broadcast_from_rank_0(lambda: _prepare(folder))
        staged = StagedSave(
            folder, "torch_dist", has_index=layout == SHARDED, or_in_place=False, is_joint=True
        )
    target, staging = Path(staged.folder), Path(staging_of(staged.folder))
    own_file = target / pytorch_format.rank_file(collectives.rank())
    with discarding_on_error(target):
        with explained(doing):
            if layout == SHARDED:
                state = _write_shards(target, job, weights, state)
            else:
                weights, state = _gathered(job, weights, state)
        with failing_by_the_commit(target), explained(doing):
            by_all = map(pytorch_format.rank_file, range(collectives.size()))
            note_written(target, [own_file.name], by_all)
            torch.save(own, own_file)
            if collectives.rank() == 0:
                record_in(staging, has_optimizer=state is not None)
                shared |= {} if state is None else {pytorch_format.OPTIMIZER[layout]: state}
                _write_shared(staging, layout, weights, shared, along)
        with explained(doing):
            first = [*shared, pytorch_format.WEIGHTS] if collectives.rank() == 0 else []
            seal_files(target, [own_file, *filter(Path.exists, map(staging.joinpath, first))])
            record_fingerprints(job, target)
    with explained(doing):
        staged.publish()
        collectives.broadcast_from_rank_0(lambda: _remove_leftovers(folder, older))
    timer.finish(folder, asynchronous=False)


def _local_folder(path: AnyPath) -> Path:
    if not is_local(path):
        raise CheckpointFixError(f"{str(path)!r} is not a path on a file system")
    return Path(path).expanduser()


def _chosen_layout(layout: str | None, job: Job) -> str:
    if layout not in (None, SHARDED, FULL):
        raise CheckpointFixError(f"layout={layout!r}: choose {SHARDED!r} or {FULL!r}")
    if job.helpers and layout == SHARDED:
        raise CheckpointFixError("this optimizer's helpers give whole tensors: use layout='full'")
    return layout or (FULL if job.helpers else SHARDED)


def _frozen_names(job: Job, frozen: Prefixes) -> set[str]:
    names = under(frozen, [*job.tensors, *job.objects], "frozen")
    if trained := [n for n in names if n in job.tensors and job.tensors[n].requires_grad]:
        raise CheckpointFixError(
            f"`frozen` would leave {some_of(trained)} out of the checkpoint, but they require "
            "gradients, so their training would be lost"
        )
    return names


def _shared_files(job: Job, left_out: set[str], extra: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(extra, Mapping | None):
        raise CheckpointFixError(f"extra: give a dict, not a {type(extra).__name__}")
    files: dict[str, Any] = {
        COMMON: {
            "extra": dict(extra or {}),
            "model": {name: value for name, value in job.objects.items() if name not in left_out},
            "frozen": sorted(left_out),
            "ties": job.ties(),
            "kinds": job.kinds(),
        }
    }
    if job.schedulers:
        files[pytorch_format.SCHEDULER] = job.scheduler_state()
    if job.scaler is not None:
        files[pytorch_format.SCALER] = job.scaler.state_dict()
    if any(isinstance(leaf, DTensor) for _, leaf in leaves(files)):
        raise CheckpointFixError(
            "`extra` or a module's extra state holds a DTensor, of which only rank 0's shard would "
            "be saved. Give a second model, such as an average, with the first in a ModuleDict"
        )
    return files


def _require_alike(folder: Path, layout: str, weights: dict[str, Any], state: Any) -> None:
    """Else a collective would hang, or one rank's state be dropped."""
    entries = state and {name: sorted(each) for name, each in state["state"].items()}
    outline = zlib.crc32(repr([folder.name, layout, list(weights), entries]).encode())
    if collectives.all_gather_nonempty(
        outline != collectives.broadcast_from_rank_0(lambda: outline)
    ):
        raise CheckpointFixError(
            "the ranks differ in the path, the layout, the model's names or the parameters that "
            "have optimizer state. Pipeline stages and ZeroRedundancyOptimizer are not supported"
        )


def _prepare(folder: Path) -> list[str]:
    """Gives the files of the checkpoint that is there."""
    folder.mkdir(parents=True, exist_ok=True)
    finish_interrupted_save(folder)
    if older := read_manifest(folder):
        return older.files
    found = [name for name in _OF_OTHERS if (folder / name).exists()]
    if first_save.is_uncommitted(os.listdir(folder)):
        found = list(itertools.filterfalse(first_save.is_written_in_place, found))
    if found:
        raise CheckpointFixError(
            f"{folder} holds another program's {found[0]}, and a mix of the two could be loaded. "
            "Choose a new folder"
        )
    return []


def _without_large(state: dict[str, Any]) -> dict[str, Any]:
    """None marks the place of each tensor that the shards hold."""
    entries = {name: dict(each) for name, each in state["state"].items()}
    for name, kind, _ in _optimizers.large_tensors(state):
        entries[name][kind] = None
    return state | {"state": entries}


def _write_shards(folder: Path, job: Job, weights: dict[str, torch.Tensor], state: Any) -> Any:
    """Gives what is left of the optimizer's state."""
    items = {
        pytorch_format.weight_key(name): tensor.detach()
        for name, tensor in weights.items()
        if collectives.rank() == 0 or name not in job.buffers or isinstance(tensor, DTensor)
    }
    for name, kind, tensor in _optimizers.large_tensors(state) if state else ():
        items[pytorch_format.state_key(name, kind)] = tensor
    writer_class = DirectWriter if is_enabled("shards-written-slowly") else FileSystemWriter
    writer = writer_class(folder, sync_files=False)  # The commit syncs.
    watch_index(writer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        state_dict_saver.save(
            items,
            storage_writer=writer,
            planner=DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )
    return state and _without_large(state)


def _gathered(job: Job, weights: dict[str, torch.Tensor], state: Any) -> tuple[Any, Any]:
    """On rank 0's host. The others hold one whole tensor at a time."""

    def on_first(tensor: torch.Tensor) -> Any:
        full = whole(tensor)
        return full.cpu() if collectives.rank() == 0 else None

    if job.helpers:
        owned = Owned(job.model, job.helpers)
        found = owned.weights(on_every_rank=False)
        # They give only parameters, and each under one of its names.
        found |= {n: found[tie[0]] for tie in job.ties() for n in tie if tie[0] in found}
        weights = {n: on_first(t) if n in job.buffers else found.get(n) for n, t in weights.items()}  # type: ignore[misc]
        return weights, owned.state(job.optimizers[0], False) if job.optimizers else None
    for name, kind, tensor in list(_optimizers.large_tensors(state)) if state else ():
        state["state"][name][kind] = on_first(tensor)
    return {name: on_first(tensor) for name, tensor in weights.items()}, state


def _write_shared(
    folder: Path, layout: str, weights: Any, shared: dict[str, Any], along: dict[str, Path | str]
) -> None:
    names = [*shared, *along, *map(pytorch_format.rank_file, range(collectives.size()))]
    if layout == FULL:
        write_weights(folder / pytorch_format.WEIGHTS, weights)
    for name, content in shared.items():
        torch.save(content, folder / name)
    for name, source in along.items():
        if isinstance(source, Path):
            shutil.copyfile(source, folder / name)
        else:
            (folder / name).write_text(source)
    names.append(pytorch_format.WEIGHTS if layout == FULL else INDEX)
    (folder / CONFIG).write_text(Manifest(layout, collectives.size(), sorted(names)).as_text())


def _remove_leftovers(folder: Path, older: list[str]) -> None:
    """A load would ignore them, but another program might not."""
    current = read_manifest(folder)
    for name in set(older).difference(current.files if current else older):
        if is_reserved(name):  # A file that was copied along may have been the user's original.
            remove_outdated(folder / name)
