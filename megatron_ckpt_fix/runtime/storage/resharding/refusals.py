"""Why `dp_reshardable` state cannot be loaded on this layout, and what to do then."""

import os
from pathlib import Path
from typing import Any

from ...disk import layout_map
from ...disk.checked_files import CheckedFolder
from ...errors import CheckpointFixError, megatrons_error
from ...paths import SIDECAR, is_local
from ..load import as_torchs

NO_MAP = (
    f"it has no map of its {layout_map.FORMAT} buckets. Either it was saved without "
    f"megatron-ckpt-fix or by an early release of it, or its {SIDECAR} is gone"
)
_NEW_OPTIMIZER = "leave the optimizer out (--no-load-optim, or load_optim=False in Bridge)"


class Unmappable(Exception):
    """Its text is the cause."""


def refusal(checkpoint: object, cause: object) -> CheckpointFixError:
    return as_torchs(CheckpointFixError(_message(checkpoint, cause)), megatrons_error())


def require_layout_map(checkpoint: Any, format: str, mismatch: str) -> None:
    """Where the loops refuse another tensor- or pipeline-parallel size. All ranks find alike."""
    if format != layout_map.FORMAT:
        cause = f"its format is {format}"
    elif not (isinstance(checkpoint, str | os.PathLike) and is_local(checkpoint)):
        cause = "a local checkpoint, or one in an object store, has no map of its buckets"
    elif not layout_map.names_in(CheckedFolder(Path(checkpoint))):
        cause = NO_MAP
    else:
        return
    raise CheckpointFixError(
        f"{mismatch}: not supported for DistributedOptimizer with sharding type {format}, since "
        + _message(checkpoint, cause)
    )


def _message(checkpoint: object, cause: object) -> str:
    return (
        f"the optimizer's state in {checkpoint} does not fit this job's parallel layout, bucket "
        f"size or trained parameters, and cannot be mapped to them: {cause}. Resume with the "
        f"settings that saved it, or try `megatron-ckpt-fix convert {checkpoint} OUT`, which "
        f"writes a copy for any layout, or {_NEW_OPTIMIZER}"
    )
