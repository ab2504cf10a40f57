"""What a `fully_reshardable` checkpoint with the same state holds."""

import functools
from typing import NamedTuple

from ...runtime.disk.layout_map import ShardMap, parse_key
from ...runtime.errors import CheckpointFixError
from ...runtime.wording import some_of
from ..masters.flattened import flattened_shapes
from ..masters.maps import maps_of
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..workers import Team, isolated
from . import optimizers, tensors
from .common_state import rewritten
from .optimizers import FORMAT, SHARD_KEY, State
from .shards import Contents
from .tensors import STATE_KEY, Unconvertible

BUCKETS, MODEL_SPACE, FULLY = "dp_reshardable", "fully_sharded_model_space", "fully_reshardable"
_METADATA, _NO_PREFIX = "content_metadata", "chained_optim_avoid_prefix"
_REQUEST = "distrib_optim_sharding_type"


class Outline(NamedTuple):
    """What the common state says about the distributed optimizers."""

    format: str | None  # None if it has none.
    requested: object  # The format that a loop asks for, by the content metadata.
    is_chain: bool
    avoids_prefix: bool  # A load then asks for keys without `chained_N.`.


def outline_of(checkpoint: Checkpoint) -> Outline:
    def read(item: Item) -> Outline:
        leaves = checkpoint.contents(item, checkpoint.open(item).archive).leaves
        formats = {path: str(leaf) for path, leaf in leaves.items() if path[-1:] == (FORMAT,)}
        return Outline(
            some_of(formats.values()) or None,
            leaves.get((_METADATA, _REQUEST)),
            any(path[-2:-1] == ("1",) for path in formats),
            leaves.get((_METADATA, _NO_PREFIX)) is True,
        )

    return isolated(read, checkpoint.common)


def as_reshardable(
    checkpoint: Checkpoint, outline: Outline, experts_apart: bool | None, team: Team
) -> Contents:
    """Every rank calls it. `experts_apart` is None to keep the optimizers as they were chained."""
    _require_known_format(checkpoint, outline, experts_apart)
    maps = maps_of(checkpoint, team) if outline.format == BUCKETS else []
    return team.on_every_rank(lambda: _contents(checkpoint, outline, maps, experts_apart))


def _require_known_format(
    checkpoint: Checkpoint, outline: Outline, experts_apart: bool | None
) -> None:
    if outline.format not in (BUCKETS, MODEL_SPACE, FULLY, None):
        raise Unconvertible(
            f"its optimizer is saved as {outline.format}, and only {BUCKETS} and {MODEL_SPACE} "
            "are converted. Load it on the layout that saved it, and save it in one of those"
        )
    is_known = parse_key if outline.format == BUCKETS else lambda key: False
    others = [key for key in checkpoint.tensors if not is_known(key)]
    others += [] if outline.format == BUCKETS else checkpoint.objects
    if strangers := list(filter(SHARD_KEY.fullmatch, others)):
        described = outline.format or "no distributed optimizer"
        raise Unconvertible(f"its common state names {described}, but it has {some_of(strangers)}")
    if outline.format and not any(
        parse_key(k) or STATE_KEY.fullmatch(k) for k in checkpoint.tensors
    ):
        raise Unconvertible(f"its optimizer's format is {outline.format}, but it has no such state")
    if experts_apart is not None and not outline.format:
        raise _needless_option("the distributed optimizer")


def _needless_option(purpose: str) -> CheckpointFixError:
    return CheckpointFixError(
        f"--expert-parallel is for {purpose}, and this checkpoint has none. Leave the option out"
    )


def _contents(
    checkpoint: Checkpoint, outline: Outline, maps: list[ShardMap], experts_apart: bool | None
) -> Contents:
    shapes = flattened_shapes(checkpoint)
    found = {
        key: tensors.carried_over(tensor, shapes.get(key))
        for key, tensor in checkpoint.tensors.items()
        if not parse_key(key)
    }
    objects = [item for key, item in checkpoint.objects.items() if not SHARD_KEY.fullmatch(key)]
    if not outline.format and outline.requested in (BUCKETS, MODEL_SPACE):
        # verl keeps the optimizer in another folder, but takes its format from the model's.
        return Contents(found, objects, rewritten(checkpoint, _request_fully))
    if outline.format in (FULLY, None) and experts_apart is None:
        return Contents(found, objects, None)
    if outline.format == MODEL_SPACE:
        found = tensors.by_key(tensors.from_model_space(found))
    found = tensors.by_key([*found.items(), *tensors.from_buckets(checkpoint, maps)])
    states = list(filter(None, map(STATE_KEY.fullmatch, found)))
    if experts_apart and not any("experts." in state[4] for state in states):
        raise _needless_option("a model that trains experts")
    is_uneven = outline.format == MODEL_SPACE and {bool(s[2]) for s in states} != {outline.is_chain}
    # On 0.13 a stage without experts has one optimizer. Later releases have two on every stage.
    if is_uneven and not outline.is_chain and experts_apart is None:
        experts_apart = True
    is_bare = outline.avoids_prefix or is_uneven or experts_apart is not None
    if is_bare:
        found = tensors.by_key((tensors.without_chain(key), each) for key, each in found.items())
    change = functools.partial(_change_common, checkpoint, maps, experts_apart, is_bare)
    return Contents(found, objects, rewritten(checkpoint, change))


def _change_common(
    checkpoint: Checkpoint,
    maps: list[ShardMap],
    experts_apart: bool | None,
    is_bare: bool,
    common: State,
) -> None:
    if maps:
        optimizers.gather_settings(common, checkpoint, maps)
    parts = optimizers.parts_in(common).values()
    if not parts:
        raise Unconvertible("its common state is not made of plain dicts, as Megatron's is")
    for part in parts:
        optimizers.make_portable(part)
        part[FORMAT] = FULLY
    if experts_apart is not None:
        optimizers.regroup_experts(common, experts_apart, checkpoint)
    _request_fully(common)
    if is_bare:
        common[_METADATA][_NO_PREFIX] = True


def _request_fully(common: State) -> None:
    """The loops build their request by this, and take no notice of the saved arguments."""
    metadata = common.get(_METADATA)
    if not isinstance(metadata, dict | None):
        raise Unconvertible(f"its {_METADATA} is not a plain dict")
    common[_METADATA] = (metadata or {}) | {_REQUEST: FULLY}
