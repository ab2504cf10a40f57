"""The fingerprints of all ranks' live state, merged into one record."""

import json
from collections import defaultdict
from typing import Any, TypedDict

from ..disk.guard_record import Record, checksum
from . import same_run


class PlainSnapshot(TypedDict):
    """What a rank sends of its `Snapshot`. Local checkpoints store it, so it is a format too."""

    coordinates: list[int]
    setup: set[str]
    sums: dict[Any, int]  # By component, name, the shard's offset, and the rank that holds it.
    kinds: dict[tuple[str, str], str]  # Each tensor's shape and dtype.
    facts: dict[tuple[str, str], list[str]]
    random: dict[str, list[str]]
    unsaved_random: dict[str, list[str]]  # At a save: the streams that it does not hold.
    drawn: set[str]
    run: dict[str, Any]
    flaws: dict[str, list[str]]
    unread: set[tuple[str, str]]
    left_out: dict[str, str]
    errors: list[str]


def merge(snapshots: list[PlainSnapshot]) -> Record:
    """Takes one snapshot for each rank, in the order of the ranks."""
    facts: dict[tuple[str, str], set[str]] = defaultdict(set)
    for snapshot in snapshots:
        for key, names in snapshot["facts"].items():
            facts[key].update(names)
    return {
        "ranks": len(snapshots),
        "layout": checksum([snapshot["coordinates"] for snapshot in snapshots]),
        "setup": sorted(set().union(*(snapshot["setup"] for snapshot in snapshots))),
        "tensors": _merged_tensors(snapshots),
        "facts": [[kind, json.loads(text), sorted(names)] for (kind, text), names in facts.items()],
        "random": _by_stream([snapshot["random"] for snapshot in snapshots]),
        "unsaved_random": _by_stream([snapshot["unsaved_random"] for snapshot in snapshots]),
        "drawn": sorted(set().union(*(snapshot["drawn"] for snapshot in snapshots))),
        "flaws": sorted({flaw for snapshot in snapshots for flaw in snapshot["flaws"]}),
        "run": same_run.merge([snapshot["run"] for snapshot in snapshots]),
        "errors": sorted({error for snapshot in snapshots for error in snapshot["errors"]}),
    }


def _by_stream(ranks: list[dict[str, list[str]]]) -> dict[str, list[list[str]]]:
    names = dict.fromkeys(name for streams in ranks for name in streams)
    return {name: [streams.get(name, []) for streams in ranks] for name in names}


def _merged_tensors(snapshots: list[PlainSnapshot]) -> dict[str, dict[str, list[str]]]:
    """By component and name: the sum, the shape and dtype, and a digest if its copies differ."""
    copies: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(int)))
    kinds: dict[tuple[str, str], str] = {}
    for snapshot in snapshots:
        for (component, name, offset, holder), value in snapshot["sums"].items():
            copies[component, name][offset][holder] += value
        for key, kind in snapshot["kinds"].items():
            kinds[key] = max(kind, kinds.get(key, ""))  # State that is absent has no dtype.
    unread = set().union(*(snapshot["unread"] for snapshot in snapshots))
    tensors: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for (component, name), boxes in copies.items():
        values = [[v % 2**64 for _, v in sorted(boxes[box].items())] for box in sorted(boxes)]
        total = sum(held[0] for held in values) % 2**64
        spread = [checksum(values)] if any(len(set(held)) > 1 for held in values) else []
        tensors[component][name] = [f"{total:x}", kinds[component, name], *spread]
    for component, name in unread:
        tensors[component][name] = []
    return dict(tensors)
