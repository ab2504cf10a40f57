"""The guard's ends in Megatron: it fingerprints the live state at a save, and checks a resume."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import components, kinds, log
from ..collectives import all_reduce_flags, gather_to_rank_0
from ..optimizer_view import weights_of
from ..paths import INDEX, AnyPath, is_local
from . import participants, record_file
from .loop_progress import is_loop_loading, position
from .placement import Piece, pieces_of, sharded_entries
from .random_streams import live_streams, streams_in
from .resume import Load, Resume, supersede
from .snapshot import Snapshot


class _Job:
    """The live objects behind a sharded state dict, or behind a legacy checkpoint's models."""

    def __init__(self, state: Any, models: list[torch.nn.Module] | None = None) -> None:
        entries = list(sharded_entries(state))
        by_tensor = {id(entry.data): entry for entry in entries}
        places: dict[str, list[Piece]] = {}
        self.has_optimizer = models is not None or any("optimizer." in e.key for e in entries)
        self.models = list(models or ())
        self.snapshot = Snapshot(self.models, places)
        self.parts: list[Any] = []
        with self.snapshot.reading():
            if models is None:
                self.models += participants.models_holding(by_tensor)
            self.parts = participants.optimizers_of(self.models)
            for name, tensor in weights_of(self.models).items():
                if id(tensor) in by_tensor and (pieces := pieces_of(by_tensor[id(tensor)])):
                    places[name] = pieces


class GuardedSave:
    """Every rank makes one before anything is written, and finishes it once the index is."""

    def __init__(self, state: Any, folder: AnyPath, models: Any = None) -> None:
        self._folder, self._snapshot = folder, None
        if not is_local(folder):
            return
        job = _Job(state, models)
        snapshot = job.snapshot
        if job.models:
            with snapshot.reading():
                snapshot.add_weights()
                trained = job.parts if job.has_optimizer else []
                snapshot.add_optimizer_state(trained)
                snapshot.add_settings(trained, participants.scheduler_of(job.parts))
                snapshot.add_fact(components.POSITION, position(state.get("iteration")))
                streams = live_streams()
                saved = set(streams.values() if models else streams_in(state))
                snapshot.random = {name: [each] for name, each in streams.items() if each in saved}
        self._snapshot = snapshot.as_plain()

    def finish(self, witness: AnyPath = INDEX) -> None:
        if self._snapshot is not None and (snapshots := gather_to_rank_0(self._snapshot)):
            folder = Path(self._folder)
            store_record(folder, folder / witness, record_file.merge(snapshots))


def store_record(folder: Path, witness: Path, record: record_file.Record) -> None:
    """A failure here only warns, even in strict mode, since the checkpoint itself is good."""
    failures = list(record["errors"])
    if (record["tensors"] or failures) and witness.is_file():
        try:
            record_file.write(folder, witness, record)
        except OSError as error:
            failures.append(str(error))
    if failures:
        log.log_warning(f"a resume from this save cannot be verified: {failures[0]}", kinds.STORAGE)


class GuardedLoad:
    """Made from the template, and finished with what was loaded."""

    def __init__(self, template: Any, folder: AnyPath, validating: bool, group: Any = None) -> None:
        self._folder = folder
        self._job = _Job(template) if dist.is_initialized() else None
        # Waiting for a rank that is not loading would hang the job.
        self._together = self._job is not None and (
            dist.get_world_size() == 1
            or (group in (None, dist.group.WORLD) and (validating or is_loop_loading()))
        )

    def finish(self, loaded: Any) -> None:
        if not (job := self._job):
            return
        if self._together:
            has_streams = False
            with job.snapshot.reading():
                has_streams = bool(job.models) and any(streams_in(loaded))
            _watch(job, Load(self._folder, job.has_optimizer, has_streams, loaded.get("iteration")))
        elif job.models:
            supersede(job.parts)
            log.log_note(
                "load not verified: without validate_access_integrity on all ranks, the guard "
                "cannot tell that every rank takes part"
            )


def guard_legacy_save(file: AnyPath, models: list[torch.nn.Module]) -> None:
    """For Megatron-LM's `torch` format, once this rank's file is written."""
    if dist.is_initialized() and is_local(file):
        path = Path(file).absolute()
        GuardedSave({}, path.parents[1], models).finish(path)


def guard_legacy_load(file: AnyPath, models: Any, optimizer: bool, streams: bool) -> None:
    if dist.is_initialized():
        folder = Path(file).absolute().parents[1] if is_local(file) else file
        _watch(_Job({}, models), Load(folder, optimizer, streams, None))


def _watch(job: _Job, load: Load) -> None:
    """All ranks decide alike, since those that watch will wait for each other."""
    flags = bool(job.models), not job.parts, load.has_optimizer, bool(job.snapshot.errors)
    models, untrained, optimizers, failed = all_reduce_flags(*flags)
    if failed:
        supersede(job.parts)
        error = job.snapshot.errors[0] if job.snapshot.errors else "it failed on another rank"
        log.warn(
            f"load not verified: the guard cannot read this job's state: {error}", kinds.STORAGE
        )
    elif models and untrained:
        log.log_note("load not verified: no optimizer of Megatron's trains this model yet")
    elif models:
        Resume(job.snapshot, job.models, job.parts, load._replace(has_optimizer=bool(optimizers)))
