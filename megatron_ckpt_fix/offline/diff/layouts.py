"""Decides how the parts of two checkpoints are compared whose meaning depends on the layout."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ...runtime.disk.atlas import Atlas
from ...runtime.disk.layout_map import FORMAT, ShardMap, parse_key
from ...runtime.wording import some_of
from ..masters.inference import NotInferred
from ..masters.maps import maps_of
from ..reader import keys
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts
from ..reader.saved_maps import usable_maps
from ..workers import Team
from .optimizer_settings import has_tensors_as_settings
from .optimizer_state import name_of

_SHARD = re.compile(r"(.*)/shard_[\d.]*_([\d.]*)")
_BY_NAME = "fully_reshardable", "fully_sharded_model_space"
_UNDISTRIBUTED = "undistributed"


@dataclass
class Plan:
    maps: list[list[ShardMap]]  # Of each side. They may be empty.
    has_same_maps: bool = False  # The buckets are compared whole, but under the model's keys.
    is_translated: bool = False  # State is compared by model tensor, and groups by their kind.
    obstacles: dict[str, list[str]] = field(default_factory=dict)  # Keys' patterns, by reason.
    unplaced: list[str] = field(default_factory=list)  # Keys that even both sides may lack.
    notes: list[str] = field(default_factory=list)


def plan_for(sides: list[Checkpoint], facts: list[Facts], team: Team) -> Plan:
    saved = team.on_every_rank(lambda: list(map(usable_maps, sides)))
    plan = Plan([each.maps for each in saved])
    plan.notes += [f"{each.flaw}. Its maps were not used." for each in saved if each.flaw]
    states = list(map(_state_shapes, sides))
    if all(states):
        _plan_optimizer(plan, sides, facts, states, team)
    one, other = map(_grids, sides)
    for name in sorted(one.keys() & other.keys()):
        if one[name] != other[name] and "_extra_state" not in name:
            a, b = (" and ".join(sorted(each[name])).replace(".", "x") for each in (one, other))
            plan.obstacles[f"{name} is kept for {a} ranks in A and for {b} in B."] = [name]
    return plan


def _plan_optimizer(
    plan: Plan,
    sides: list[Checkpoint],
    facts: list[Facts],
    states: list[dict[str, tuple[int, ...]]],
    team: Team,
) -> None:
    formats = [each.format or _UNDISTRIBUTED for each in facts]
    chains = [{key.partition("optimizer.")[0] for key in each} for each in states]
    patterns = ["optimizer", "chained_*.optimizer"] if chains != [{""}] * 2 else ["optimizer"]
    if formats[0] != formats[1]:
        contrast = f"The optimizer's state is {formats[0]} in A and {formats[1]} in B"
        patterns.append("common.optimizer")
    elif _means_the_same(formats[0], sides, states, chains, plan.maps):
        unplaced = any(shard.unplaced for shard in plan.maps[0])
        plan.has_same_maps = all(plan.maps) and not unplaced and not _has_owners(sides)
        return
    else:
        contrast = f"The optimizer's state is {formats[0]}, and is laid out differently in A and B"
    if hindrance := _translate(plan, sides, facts, team):
        plan.obstacles[f"{contrast}. {hindrance}."] = patterns
    else:
        plan.notes.append(f"{contrast}, so it was compared by model tensor.")


def _means_the_same(
    format: str,
    sides: list[Checkpoint],
    states: list[dict[str, tuple[int, ...]]],
    chains: list[set[str]],
    maps: list[list[ShardMap]],
) -> bool:
    """Whether equal keys stand for the same parameters in both."""
    if format == _UNDISTRIBUTED:
        return True
    if format == "fully_reshardable":
        return chains[0] == chains[1]
    if states[0] != states[1]:
        return False
    if not all(maps):
        return _are_cut_alike(*sides)
    one, other = ({shard.shard: shard for shard in each if shard.buckets} for each in maps)
    return one.keys() == other.keys() and all(one[k].is_laid_out_like(other[k]) for k in one)


def _are_cut_alike(one: Checkpoint, other: Checkpoint) -> bool:
    """The weights. Expert TP in the place of expert parallelism leaves the buckets' sizes equal."""
    shared = itertools.filterfalse(keys.is_optimizer, one.tensors.keys() & other.tensors.keys())
    pairs = ((one.tensors[key], other.tensors[key]) for key in shared)
    return all(
        a.shape != b.shape or {c.sizes for c in a.chunks} == {c.sizes for c in b.chunks}
        for a, b in pairs
    )


def _translate(plan: Plan, sides: list[Checkpoint], facts: list[Facts], team: Team) -> str:
    """Or says why the state cannot be compared by model tensor."""
    if not {each.format for each in facts} <= {FORMAT, *_BY_NAME}:
        return f"Only {FORMAT}, {' and '.join(_BY_NAME)} can be compared across layouts and formats"
    if _has_owners(sides):
        return "One of them holds the optimizers of several models"
    if any(map(has_tensors_as_settings, facts)):
        return "The settings of one of the optimizers hold tensors"
    maps = list(plan.maps)
    for number, name in enumerate("AB"):
        try:
            maps[number] = maps[number] or maps_of(sides[number], team)
        except NotInferred as refusal:
            return f"{name} has no map of its buckets, and none can be inferred: {refusal.cause}"
    atlases = list(map(Atlas, maps))
    if unplaced := atlases[0].unplaced | atlases[1].unplaced:
        if "" in unplaced:
            return "The maps do not name every parameter"
        # The model's factory stores each under keys that start like its own.
        reason = f"The maps do not show where the optimizer's state of {some_of(unplaced)} belongs."
        plan.obstacles[reason] = [name_of("*", f"{key}*") for key in sorted(unplaced)]
        plan.unplaced = [name_of("param", key) for key in unplaced]
    if interleaved := _interleaved_differently(*atlases):
        reason = f"The optimizer's state of {some_of(interleaved)} is GLU-interleaved."
        plan.obstacles[reason] = [name_of("*", key) for key in sorted(interleaved)]
    plan.maps, plan.is_translated = maps, True
    return ""


def _interleaved_differently(one: Atlas, other: Atlas) -> set[str]:
    """Such state is in the same order only with the same blocks and the same shards."""

    def form(atlas: Atlas, key: str) -> object:
        return atlas.interleaved.get(key), {each.run.box for each in atlas.sources.get(key, ())}

    return {k for k in one.interleaved | other.interleaved if form(one, k) != form(other, k)}


def _has_owners(sides: list[Checkpoint]) -> bool:
    """A framework may put each model's name in front of its optimizer's keys."""
    return any(parse_key(k) and not keys.is_optimizer(k) for each in sides for k in each.tensors)


def _state_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    shapes = {keys.neutral(key): tensor.shape for key, tensor in checkpoint.tensors.items()}
    shapes |= dict.fromkeys(checkpoint.objects, ())
    return {key: shape for key, shape in shapes.items() if keys.is_optimizer(key)}


def _grids(checkpoint: Checkpoint) -> dict[str, set[str]]:
    grids = defaultdict(set)
    shards = Counter(m.groups() for m in map(_SHARD.fullmatch, checkpoint.objects) if m)
    for (name, grid), count in shards.items():
        has_spare_cells = name == "rng_state" and grid.isdigit()  # See `stream_shards`.
        grids[name].add(str(count) if has_spare_cells else grid)
    return grids
