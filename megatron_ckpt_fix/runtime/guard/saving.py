"""Fingerprints the live state at a save, and stores the record."""

from pathlib import Path
from typing import Any

import torch

from .. import components, kinds, log
from ..disk import guard_record
from ..disk.guard_record import Record
from . import participants, same_run
from .contents import Contents
from .loop_progress import position
from .mid_step import note_mid_step
from .packing import PlainSnapshot
from .random_streams import live_streams, streams_in


def fingerprint(state: Any, models: list[torch.nn.Module] | None = None) -> PlainSnapshot:
    """A save of the optimizer records the weights too, wherever the job keeps those."""
    contents = Contents(state, models)
    snapshot = contents.new_snapshot()
    with snapshot.reading():
        held = set(streams_in(state))
        streams = live_streams() if held or contents.models else {}
        for name, digest in streams.items():
            if digest in held or contents.is_legacy:
                snapshot.random[name] = [digest]
            elif contents.has_optimizer or held:
                snapshot.unsaved_random[name] = [digest]
        if contents.models:
            trained = contents.parts if contents.has_optimizer else []
            snapshot.add_weights()
            snapshot.add_optimizer_state(trained)
            snapshot.add_settings(trained, participants.scheduler_of(contents.parts))
            snapshot.add_fact(components.POSITION, position(state.get("iteration")))
            if contents.has_optimizer or contents.is_legacy:
                note_mid_step(snapshot, contents.models)
        snapshot.run = same_run.describe(resumed=False)
    return snapshot.as_plain()


def store_record(folder: Path, witness: Path, record: Record) -> None:
    """A failure here only warns, even in strict mode, since the checkpoint itself is good."""
    failures = list(record["errors"])
    if (record["tensors"] or record["random"] or failures) and witness.is_file():
        try:
            guard_record.write(folder, witness, record)
        except OSError as error:
            failures.append(str(error))
    if failures:
        log.log_warning(f"a resume from this save cannot be verified: {failures[0]}", kinds.STORAGE)
