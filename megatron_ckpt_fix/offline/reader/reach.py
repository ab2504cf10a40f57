"""On which parallel layouts the format of a checkpoint's optimizer lets it resume."""

import math
import shlex
from collections import Counter
from typing import NamedTuple

from ...runtime.disk.layout_map import FORMAT, ShardMap, bucket_keys
from ...runtime.wording import some_of
from .checkpoint import Checkpoint
from .saved_maps import usable_maps

_ANY, _SAME_TP, _BOUND = "any", "same-tensor-parallel-size", "other-data-parallel-sizes"
_SAVE_AGAIN = "resume with the fixes on the layout that saved it, and save again"


class Reach(NamedTuple):
    on_stock: str
    with_fixes: str
    notes: list[str]


def reach_of(checkpoint: Checkpoint, format: str | None) -> Reach:
    convert = f"`megatron-ckpt-fix convert {shlex.quote(str(checkpoint.folder))} OUT`"
    if format == "fully_sharded_model_space":
        note = (
            f"No megatron-core after 0.15 loads {format} optimizer state, with the fixes or "
            f"without. {convert} writes a copy that they load."
        )
        return Reach(_ANY, _ANY, [note])
    if format in ("dp_zero_gather_scatter", "fully_sharded_bucket_space"):
        return Reach(_BOUND, _BOUND, [])
    if format != FORMAT:
        return Reach(_ANY, _ANY, [])
    saved = usable_maps(checkpoint)
    with_fixes, note = (
        _with_maps(checkpoint, saved.maps, convert)
        if saved.maps
        else (_BOUND, _without_maps(checkpoint, saved.flaw, convert))
    )
    return Reach(_BOUND, with_fixes, [note] if note else [])


def _without_maps(checkpoint: Checkpoint, flaw: str, convert: str) -> str:
    lack = flaw or "It has no map of its buckets"
    has_weights = len(bucket_keys(checkpoint.tensors)) < len(checkpoint.tensors)
    if _dtypes_of_masters(checkpoint) != {"float32"} or not has_weights:
        return f"{lack}, and too little to infer one from. For other layouts, {_SAVE_AGAIN}."
    return f"{lack}. For other layouts, try {convert}, which infers one, or {_SAVE_AGAIN}."


def _with_maps(checkpoint: Checkpoint, maps: list[ShardMap], convert: str) -> tuple[str, str]:
    """As `runtime/storage/resharding/refusals.py` decides at a load."""
    if unplaced := {each.key for shard in maps for each in shard.unplaced}:
        if "" in unplaced:
            return _BOUND, (
                "The job that saved it did not give the optimizer's sharded_state_dict the "
                "model's entry of each parameter, so its maps are incomplete."
            )
        return _BOUND, (
            f"Its maps cannot place {some_of(unplaced)}, which the model stores through a factory "
            "that does more than cut them into runs of rows."
        )
    if partial := _with_missing_shards(maps):
        return _BOUND, f"Its maps lack some tensor-parallel shards of {some_of(partial)}."
    if interleaved := {key for shard in maps for key in shard.interleaved}:
        return _SAME_TP, f"The optimizer's state of {some_of(interleaved)} is GLU-interleaved."
    boxes = {(run.key, run.box) for shard in maps for run in shard.runs}
    shapes = {key: shape for shard in maps for key, shape in shard.shapes.items()}
    if sum(box.size for _, box in boxes) < sum(map(math.prod, shapes.values())):
        return _ANY, ""  # Some layers of a stack were frozen, which `convert` cannot store.
    if "int16" in _dtypes_of_masters(checkpoint):
        return _ANY, ""  # Stock cannot load remainders from `fully_reshardable`.
    return _ANY, f"{convert} writes a copy that stock Megatron loads on other layouts too."


def _dtypes_of_masters(checkpoint: Checkpoint) -> set[str]:
    buckets = bucket_keys(checkpoint.tensors)
    return {checkpoint.tensors[key].dtype for at, key in buckets.items() if at.state == "param"}


def _with_missing_shards(maps: list[ShardMap]) -> set[str]:
    """Whole layers and experts may be missing, if they were frozen. They are stacked in front."""
    lacking: Counter[tuple[str, tuple[int, ...]]] = Counter()
    shapes = {key: shape for shard in maps for key, shape in shard.shapes.items()}
    for key, box in {(run.key, run.box) for shard in maps for run in shard.runs}:
        axes = next((n for n, size in enumerate(box.shape) if size > 1), len(box.shape))
        at = key, box.offset[:axes]
        lacking[at] = lacking.get(at, math.prod(shapes[key][axes:])) - box.size
    return {key for key, _ in +lacking}
