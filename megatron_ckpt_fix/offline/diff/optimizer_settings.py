"""Compares the steps, group settings and loss scale of optimizers that are laid out differently.

Each shard of each optimizer in a chain has a list of groups, and expert parallelism doubles some.
So a group is known by its kind, and a setting by all the values that it has in such groups.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from ...runtime.disk.layout_map import ShardMap
from ...runtime.wording import some_of
from ..reader.facts import Facts, is_number
from ..reader.leaves import KeyPath, Kind, Leaves, Symbol, View
from .comparison import Tolerance, compare_bits
from .objects import Compared, Difference

_KIND = "wd_mult", "lr_mult"
_FLAGS = "is_decoupled_lr", "is_dsa_indexer"  # Older releases lack them.
_OF_LAYOUT = re.compile(r"(pre_)?is_expert_parallel|param_state_sharding_type")
_OBJECT = re.compile(r"(.*)\.(optimizer|grad_scaler)/[^/]*")

_Values = dict[str, dict[str, Any]]  # By a setting's key: its values, by how they are shown.


def compare_settings(
    facts: list[Facts],
    maps: list[list[ShardMap]],
    tolerance: Tolerance | None,
    skips: Callable[[str], str],
) -> Compared:
    one, other = map(_settings, facts)
    groups = list(map(_groups_by_tensor, facts, maps))
    for key in groups[0].keys() & groups[1].keys():  # Only a saved map has them.
        one[key], other[key] = groups[0][key], groups[1][key]
    values, differences, skipped = 0, [], set()
    for key in one | other:
        a, b = one.get(key, {}), other.get(key, {})
        if reason := skips(key):
            skipped.add(reason)
            continue
        values += bool(a and b)
        if not _are_equal(a, b, tolerance):
            differences.append(Difference(key, some_of(a) or None, some_of(b) or None))
    return Compared(values, differences, skipped)


def has_tensors_as_settings(facts: Facts) -> bool:
    """Megatron's own have only single numbers, which `Facts` holds as their values."""
    return any(isinstance(v, View) for _, leaves in _optimizers(facts) for v in leaves.values())


def _settings(facts: Facts) -> _Values:
    found: _Values = defaultdict(dict)
    for _, leaves in _optimizers(facts):
        for path, leaf in leaves.items():
            if isinstance(leaf, Kind) or _OF_LAYOUT.fullmatch(path[-1]):
                continue
            names = list(itertools.dropwhile(lambda n: n.isdigit() or n == "optimizer", path))
            if "param_groups" in path[:-2]:
                end = path.index("param_groups") + 2
                names = [f"param_groups({_kind_of(leaves, path[:end])})", *path[end:]]
            value = _comparable(path[-1], leaf)
            found[".".join(["optimizer", *names])][repr(value)] = value
    return found


def _groups_by_tensor(facts: Facts, maps: list[ShardMap]) -> _Values:
    found: _Values = defaultdict(dict)
    shards = {shard: leaves for shard, leaves in _optimizers(facts) if ("optimizer",) in leaves}
    for shard in (each for each in maps if each.shard in shards):
        for key, group in {(run.key, run.group) for run in shard.runs if run.group is not None}:
            kind = _kind_of(shards[shard.shard], ("optimizer", "param_groups", str(group)))
            found[f"optimizer.group_of.{key}"][kind] = kind
    return found


def _optimizers(facts: Facts) -> Iterator[tuple[str, Leaves]]:
    """The common state's part, and each shard's objects, with paths as in the common state."""
    yield "", {path: leaf for path, leaf in facts.common.items() if path[0] == "optimizer"}
    for key, leaves in facts.objects.items():
        if found := _OBJECT.fullmatch(key):
            yield found[1], {(found[2], *path): leaf for path, leaf in leaves.items()}


def _kind_of(leaves: Leaves, group: KeyPath) -> str:
    def setting(name: str) -> Any:
        return leaves.get((*group, name), leaves.get((*group, f"pre_{name}")))  # NeMo renames some.

    factors = (f"{name}={value:g}" for name in _KIND if is_number(value := setting(name)))
    return ",".join([*factors, *filter(setting, _FLAGS)])


def _comparable(name: str, leaf: Any) -> Any:
    """The formats differ in whether they store a step as a float, and a class by its name."""
    if name == "step" and is_number(leaf) and leaf == int(leaf):
        return int(leaf)
    if type(leaf) is int and leaf.bit_length() > 64:
        return hex(leaf)  # Python refuses to print a very long one in decimal.
    return leaf.text if isinstance(leaf, Symbol) else leaf


def _are_equal(a: dict[str, Any], b: dict[str, Any], tolerance: Tolerance | None) -> bool:
    if len(a) != len(b) or not all(type(v) is float for v in (*a.values(), *b.values())):
        return a.keys() == b.keys()
    one, other = (numpy.sort(list(each.values())).view(numpy.uint64) for each in (a, b))
    return not compare_bits(one, other, ("float64", "float64"), tolerance).differing
