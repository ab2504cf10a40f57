"""What `--weights-only` keeps: all but the state that only further training needs."""

import re
from pathlib import Path
from typing import Any

from ...runtime import components
from ...runtime.disk.stand_ins import StandIn
from ...runtime.paths import RUN_CONFIG
from ..masters.flattened import flattened_shapes
from ..reader import keys
from ..reader.checkpoint import Checkpoint
from .common_state import rewritten
from .optimizers import FORMAT, State
from .shards import Contents
from .tensors import Unconvertible, carried_over

_OPTIMIZER = re.compile(r"(?:^|[\W_])optimizer\.(?:state|distributed)\.")  # After a model's name.
_TRAINING = re.compile(
    r"(?:^|[\W_])(?:optim|optimizers?|schedulers?|scaler|rng|random|rerun|dataloader)(?:$|[\W_])"
)
# These describe the model or the job, and have names such as `optimizer` inside.
_DESCRIPTIVE = re.compile(r"args|content_metadata|model\d*|.*config|hyper_parameters")


def weights_of(checkpoint: Checkpoint) -> Contents:
    shapes = flattened_shapes(checkpoint)
    tensors = {
        key: carried_over(tensor, shapes.get(key))
        for key, tensor in checkpoint.tensors.items()
        if not (keys.is_optimizer(key) or _OPTIMIZER.search(key))
    }
    if not tensors:
        raise Unconvertible("it holds no weights")
    objects = [
        item
        for key, item in checkpoint.objects.items()
        if "_extra_state" in key or not _TRAINING.search(key)
    ]
    return Contents(tensors, objects, rewritten(checkpoint, _drop_training_state))


def amend_run_config(folder: Path) -> None:
    """The loops ask only for the state that the saved settings say is there."""
    if (path := folder / RUN_CONFIG).is_file():
        saving = re.compile(rb"^(  save_(?:optim|rng): )true\b", re.MULTILINE)
        path.write_bytes(saving.sub(rb"\1false", path.read_bytes()))


def record_of_weights(record: dict[str, Any]) -> dict[str, Any]:
    """The guard's, without what no load can restore any more."""
    kept = components.WEIGHTS, components.BUFFERS
    return record | {
        "tensors": {name: each for name, each in record.get("tensors", {}).items() if name in kept},
        "facts": [fact for fact in record.get("facts", ()) if fact[0] == components.POSITION],
        "random": {},
        "unsaved_random": {},
    }


def _drop_training_state(common: State) -> None:
    _prune(common, set())
    arguments = common.get("args")
    if isinstance(arguments, StandIn) and isinstance(arguments.state, dict):
        arguments.state.update(no_save_optim=True, no_save_rng=True)


def _prune(state: State, seen: set[int]) -> None:
    """Also within, since a loop with several models may nest their states."""
    seen.add(id(state))
    for key, value in list(state.items()):
        if _DESCRIPTIVE.fullmatch(str(key)):
            continue
        if _TRAINING.search(str(key)) or (isinstance(value, dict) and FORMAT in value):
            del state[key]
        elif isinstance(value, dict) and id(value) not in seen:
            _prune(value, seen)
