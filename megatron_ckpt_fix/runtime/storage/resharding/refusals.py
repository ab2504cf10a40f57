"""Why `dp_reshardable` state cannot be loaded on this layout, and what to do then."""

import os
from pathlib import Path
from typing import Any

from ...disk import layout_map
from ...disk.atlas import Atlas
from ...disk.checked_files import CheckedFolder
from ...disk.layout_map import Run, ShardMap
from ...errors import CheckpointFixError, megatrons_error
from ...paths import SIDECAR, is_local
from ..load import as_torchs

NO_MAP = (
    f"it has no map of its {layout_map.FORMAT} buckets. Either it was saved without "
    f"megatron-ckpt-fix or by an early release of it, or its {SIDECAR} is gone"
)
_NEW_OPTIMIZER = "leave the optimizer out (--no-load-optim, or load_optim=False in Bridge)"

_UNKNOWN = "is stored through a factory that does more than cut it into runs of rows"
_GIVE_ENTRIES = "give the optimizer's sharded_state_dict the model's entry of each parameter"


class Unmappable(Exception):
    """Its text is the cause."""


class Unmapped(Unmappable):
    """Only the maps are lacking, which `convert` can infer."""


def refusal(checkpoint: object, cause: Unmappable) -> CheckpointFixError:
    return as_torchs(CheckpointFixError(_message(checkpoint, cause)), megatrons_error())


def require_layout_map(checkpoint: Any, format: str, mismatch: str) -> None:
    """Where the loops refuse another tensor- or pipeline-parallel size. All ranks find alike."""
    if format != layout_map.FORMAT:
        cause = Unmappable(f"its format is {format}")
    elif not (isinstance(checkpoint, str | os.PathLike) and is_local(checkpoint)):
        cause = Unmapped("a local checkpoint, or one in an object store, has no map of its buckets")
    elif not layout_map.names_in(CheckedFolder(Path(checkpoint))):
        cause = Unmapped(NO_MAP)
    else:
        return
    raise CheckpointFixError(
        f"{mismatch}: not supported for DistributedOptimizer with sharding type {format}, since "
        + _message(checkpoint, cause)
    )


def obstacle(live: ShardMap, atlas: Atlas) -> str | None:
    """It looks at the whole shard, so that its data-parallel ranks all decide alike."""
    if live.unplaced:
        key = live.unplaced[0].key
        return f"{key} {_UNKNOWN}" if key else f"this job does not {_GIVE_ENTRIES}"
    return next(filter(None, (_obstacle_to(run, live, atlas) for run in live.runs)), None)


def _obstacle_to(run: Run, live: ShardMap, atlas: Atlas) -> str | None:
    shape, saved = live.shapes[run.key], atlas.shapes.get(run.key)
    may_differ = run.key in live.padded and len(saved or ()) == len(shape)
    if saved is not None and saved != shape and not may_differ:
        return f"{run.key} has the shape {list(saved)} there, and {list(shape)} here"
    if saved is None or not atlas.covers(run.key, run.box):
        if any(key and run.key.startswith(key) for key in atlas.unplaced):
            return f"{run.key} {_UNKNOWN}"
        if "" in atlas.unplaced:
            return f"the job that saved it did not {_GIVE_ENTRIES}"
        return f"it holds no state for all or a part of {run.key}, which may have been frozen then"
    rows = live.interleaved.get(run.key)
    if rows != atlas.interleaved.get(run.key) or (
        rows and [each.run.box for each in atlas.sources_of(run.key, run.box)] != [run.box]
    ):
        return (
            f"the state of {run.key} is GLU-interleaved, so its interleave size and its "
            "tensor-parallel size must stay as they were"
        )
    return None


def _message(checkpoint: object, cause: Unmappable) -> str:
    convert = f"megatron-ckpt-fix convert {checkpoint} OUT"
    if isinstance(cause, Unmapped):
        ways = f"try `{convert}`, which writes a copy for any layout, or {_NEW_OPTIMIZER}"
    else:
        ways = f"{_NEW_OPTIMIZER}. `{convert} --weights-only` writes a copy without it"
    return (
        f"the optimizer's state in {checkpoint} does not fit this job's model, parallel layout or "
        f"bucket size, and cannot be mapped to them: {cause}. Resume with the settings that "
        f"saved it, or {ways}"
    )
