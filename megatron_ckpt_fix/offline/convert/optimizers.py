"""The optimizers' settings, which `fully_reshardable` keeps once, in the common state."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...runtime.disk.layout_map import ShardMap
from ...runtime.disk.stand_ins import stands_for_name
from ...runtime.optimizer_names import OPTIMIZERS
from ...runtime.wording import some_of
from ..reader.checkpoint import Checkpoint
from ..reader.facts import is_number
from .pickling import comparable, load
from .tensors import Unconvertible

FORMAT = "param_state_sharding_type"
# The name of a shard, and in it the framework's name for the model and the place in the chain.
SHARD_KEY = re.compile(r"((.*?)((?:chained_\d+\.)*)optimizer\.distributed\.dp_group_idx_\d+)\.(.+)")
_OBJECT = re.compile(r"(\w+)/shard_0_1")
_BUCKET_SIZES = ("per_bucket_numel", "per_bucket_numel_unpadded")
_EXPERT = "is_expert_parallel"

State = dict[Any, Any]
_Path = tuple[Any, ...]


class _Optimizer(NamedTuple):
    owner: str
    place: tuple[int, ...]  # In its chain.


class _Shard(NamedTuple):
    name: str
    objects: State  # Such as "optimizer" and "grad_scaler".
    groups: set[int | None]  # Those that have parameters here. None stands for unknown ones.


def parts_in(common: State) -> dict[_Path, State]:
    """The state of each distributed optimizer."""
    parts, seen = {}, set()
    waiting: list[tuple[_Path, Any]] = [((), common)]
    while waiting:
        path, node = waiting.pop()
        if isinstance(node, dict) and FORMAT in node:
            parts[path] = node
        elif isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            pairs = node.items() if isinstance(node, dict) else enumerate(node)
            waiting += (((*path, key), child) for key, child in pairs)
    return parts


def gather_settings(common: State, checkpoint: Checkpoint, maps: Sequence[ShardMap]) -> None:
    """Moves in what each shard of `dp_reshardable` has saved for itself."""
    parts = parts_in(common)
    shards = _read_shards(checkpoint, maps)
    paths = _paths_of(list(shards), list(parts))
    for optimizer, own in shards.items():
        parts[paths[optimizer]].update(_merged(own, checkpoint))
    for optimizer, own in shards.items():
        if not any(shard.groups for shard in own):  # It trains nothing, and so counts nothing.
            chain = [parts[paths[each]] for each in shards if each.owner == optimizer.owner]
            steps = [g["step"] for p in chain for g in groups_in(p) if is_number(g.get("step"))]
            for group in groups_in(parts[paths[optimizer]]) if steps else ():
                group["step"] = max(steps)


def make_portable(part: State) -> None:
    """Drops what one rank has left in the common state, and what stock refuses to unpickle."""
    if others := set(_leaf_names(part.pop("param_state", {}), "")) - {"step", "padding"}:
        raise Unconvertible(f"its common state holds a fork's own {some_of(others)} per parameter")
    for group in groups_in(part):
        for key, value in list(group.items()):
            if stands_for_name(value) and value.dotted in OPTIMIZERS:
                del group[key]  # CPU offload never reads them from there.


def regroup_experts(common: State, apart: bool, checkpoint: Checkpoint) -> None:
    """With expert parallelism, stock expects a chain with a second optimizer. Else it wants one."""
    parts = parts_in(common)
    experts = [path for path, part in parts.items() if any(map(_is_for_experts, groups_in(part)))]
    if len(parts) == 1 and not experts:
        (part,) = parts.values()
        if apart:
            chain = {0: dict(part), 1: _with_groups(part, groups_in(part), True)}
            part.clear()
            part.update(chain)
        return
    home = experts[0][:-1] if experts else ()
    chain = common
    for key in home:
        chain = chain[key]
    if experts != [(*home, 1)] or set(parts) != {(*home, 0), (*home, 1)} or len(chain) != 2:
        raise Unconvertible("its optimizers are not one for dense weights and one for experts")
    if not apart:
        joined = _with_groups(chain[0], groups_in(chain[0]) + groups_in(chain[1]), False)
        groups = groups_in(joined)
        seen = [comparable(group, checkpoint) for group in groups]
        groups[:] = [group for n, group in enumerate(groups) if seen.index(seen[n]) == n]
        chain.clear()
        chain.update(joined)


def groups_in(part: State) -> list[State]:
    inner = part.get("optimizer")
    groups = inner.get("param_groups") if isinstance(inner, dict) else None
    if not (isinstance(groups, list) and all(isinstance(group, dict) for group in groups)):
        raise Unconvertible("an optimizer's parameter groups are missing, or are not Megatron's")
    return groups


def _read_shards(
    checkpoint: Checkpoint, maps: Sequence[ShardMap]
) -> dict[_Optimizer, list[_Shard]]:
    used = {each.shard: {run.group for run in each.runs} for each in maps}
    shards: dict[_Optimizer, dict[str, _Shard]] = defaultdict(dict)
    for key in sorted([*checkpoint.objects, *(f"{name}.optimizer/shard_0_1" for name in used)]):
        if not (found := SHARD_KEY.fullmatch(key)):
            continue
        name, owner, chain, rest = found.groups()
        if key not in checkpoint.objects:
            raise Unconvertible(f"it lacks {key}")
        if not (kind := _OBJECT.fullmatch(rest)):
            raise Unconvertible(f"{key} is not a part of Megatron's dp_reshardable")
        own = shards[_Optimizer(owner, tuple(map(int, re.findall(r"\d+", chain))))]
        shard = own.setdefault(name, _Shard(name, {}, used.get(name, set())))
        if kind[1] not in (*_BUCKET_SIZES, *shard.objects):
            shard.objects[kind[1]] = unwrapped(load(checkpoint, checkpoint.objects[key]), key)
    return {optimizer: list(own.values()) for optimizer, own in shards.items()}


def unwrapped(value: Any, key: str) -> Any:
    """Megatron wraps an object in a list."""
    if not (isinstance(value, list) and len(value) == 1):
        raise Unconvertible(f"{key} is not stored as Megatron stores an object")
    return value[0]


def _paths_of(optimizers: list[_Optimizer], paths: list[_Path]) -> dict[_Optimizer, _Path]:
    """A key and its place in the state dict need have nothing in common, but names usually do."""

    def likeness(optimizer: _Optimizer, path: _Path) -> int:
        return len(_words(optimizer.owner) & _words(" ".join(map(str, path))))

    found = {}
    for optimizer in optimizers:
        size = len(optimizer.place)
        fitting = [path for path in paths if path[len(path) - size :] == optimizer.place]
        most = max((likeness(optimizer, path) for path in fitting), default=0)
        best = [path for path in fitting if likeness(optimizer, path) == most]
        if len(best) > 1:  # A model with one optimizer, beside another with a chain.
            best = [path for path in best if not size and not isinstance(path[-1], int)]
        if len(best) == 1:
            found[optimizer] = best[0]
    if not len(optimizers) == len(paths) == len(set(found.values())):
        raise Unconvertible("its common state does not show where each optimizer's settings belong")
    return found


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", text.lower()))


def _merged(shards: list[_Shard], checkpoint: Checkpoint) -> State:
    """A shard without parameters in a group has no say: its step may have fallen behind."""
    busy = [shard for shard in shards if shard.groups] or shards[:1]
    lists = {shard.name: groups_in(shard.objects) for shard in busy}
    count = len(lists[busy[0].name])
    if any(len(each) != count for each in lists.values()):
        raise Unconvertible("its shards differ in their number of parameter groups")
    places = {name: _places(lists[busy[0].name], each, checkpoint) for name, each in lists.items()}
    groups = []
    for number in range(count):
        place = {name: each[number] for name, each in places.items()}
        holders = [shard for shard in busy if shard.groups & {place[shard.name], None}] or busy[:1]
        own = {shard.name: lists[shard.name][place[shard.name]] for shard in holders}
        groups.append(_agreed(own, f" of parameter group {number}", checkpoint))
    inner = {shard.name: shard.objects["optimizer"] | {"param_groups": groups} for shard in busy}
    outer = {shard.name: shard.objects | {"optimizer": inner[shard.name]} for shard in busy}
    return _agreed(outer, "", checkpoint)


def _places(wanted: list[State], groups: list[State], checkpoint: Checkpoint) -> list[int]:
    """Of the wanted groups in another shard's list. Up to 0.15, each rank lists its own first."""
    ours, theirs = (
        [comparable(group | {"step": None}, checkpoint) for group in each]
        for each in (wanted, groups)
    )
    if all(ours.count(group) == theirs.count(group) == 1 for group in ours):
        return [theirs.index(group) for group in ours]
    return list(range(len(ours)))


def _agreed(by_shard: dict[str, State], where: str, checkpoint: Checkpoint) -> State:
    (first, settings), *others = by_shard.items()
    for name, other in others:
        if differing := [
            key
            for key in settings.keys() | other.keys()
            if comparable(settings.get(key), checkpoint) != comparable(other.get(key), checkpoint)
        ]:
            raise Unconvertible(
                f"{first} and {name} differ in {some_of(differing)}{where}, and fully_reshardable "
                "has one value for all shards"
            )
    return settings


def _leaf_names(node: Any, name: Any) -> Iterator[Any]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _leaf_names(child, key)
    elif isinstance(node, list):
        for child in node:
            yield from _leaf_names(child, name)
    else:
        yield name


def _is_for_experts(group: State) -> bool:
    return group.get(_EXPERT, group.get(f"pre_{_EXPERT}")) is True  # NeMo renames it.


def _with_groups(part: State, groups: list[State], for_experts: bool) -> State:
    flagged = [
        {key: for_experts if str(key).endswith(_EXPERT) else value for key, value in group.items()}
        for group in groups
    ]
    return part | {"optimizer": part["optimizer"] | {"param_groups": flagged}}
