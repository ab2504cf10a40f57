"""What a load asks for of the rerun state, which has a shard for each rank, and what it applies."""

import math
from typing import Any

import numpy
from megatron.core.dist_checkpointing.mapping import ShardedObject

from .. import kinds, log
from ..collectives import rank, size
from ..paths import AnyPath
from .object_grids import broadcast_stored_shape

_KEY = "rerun_state_machine_state"
_IDLE = "NOT_RUNNING_YET"


def rerun_request(
    request: Any, common: Any, checkpoint: AnyPath, strictness: Any, fits: bool
) -> Any:
    """In place of the loop's `request`, which `fits` if the loop has compared the number of ranks.

    Every rank must call it. Only a result with the key "sharded" is for the machine to load.
    """
    saved = (common or {}).get("rerun_state_machine")
    wants_all = getattr(strictness, "value", strictness) == "raise_all"
    if not (saved and (request or wants_all)) or (request and fits and _state(saved) == _IDLE):
        return request
    # megatron-core 0.13.1 has a shard for each model-parallel rank instead.
    shape = broadcast_stored_shape(checkpoint, _KEY)
    if request and shape == (size(),):
        return request
    if request and not shape and _state(saved) != _IDLE:
        log.warn(
            f"{checkpoint} was saved for the rerun of a step, but lacks {_KEY}, as such a save "
            "does with ckpt_assume_constant_structure before megatron-core 0.18.2. The step runs "
            "as an ordinary one, and its result is not compared with the rejected one",
            kinds.STATE,
        )
    if not (wants_all and shape):
        return None
    # A strict load must read every key, so the ranks share out those that are of no use.
    mine = range(rank(), math.prod(shape), size())
    offsets = (tuple(map(int, numpy.unravel_index(each, shape))) for each in mine)
    return {"unused": {str(at): ShardedObject(_KEY, None, shape, at) for at in offsets}}


def applicable(saved: dict[str, Any], machine: Any) -> dict[str, Any]:
    """Only a step that waits for its replay may set the machine's state and mode."""
    if _state(saved) not in (_IDLE, "RERUNNING_IN_PLACE"):
        return saved
    return saved | {"state": type(saved["state"])[_IDLE], "mode": machine.mode}


def _state(saved: dict[str, Any]) -> str | None:
    return getattr(saved.get("state"), "name", None)
