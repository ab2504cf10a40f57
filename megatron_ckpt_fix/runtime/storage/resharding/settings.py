"""The parameter groups and the loss scale of a shard, put together from the saved shards'."""

import copy
from typing import Any

from torch.distributed.checkpoint.metadata import MetadataIndex

from ...disk.atlas import Atlas
from ...disk.layout_map import ShardMap
from ...group_kinds import EXPERT, Group, closest_group
from ...optimizer_view import plain
from ..indexed_folder import IndexedFolder
from ..safe_pickle.unpickling import load_archive
from .refusals import Unmappable


class SavedSettings:
    """Reads only the objects of the shards that it is asked for, each once."""

    def __init__(self, stored: IndexedFolder, atlas: Atlas) -> None:
        self._stored, self._atlas = stored, atlas
        self._objects: dict[str, Any] = {}

    def optimizer_for(self, live: ShardMap, own: list[Group]) -> dict[str, Any]:
        """Each group gets the settings that its parameters were saved with."""
        origins: dict[int | None, dict[tuple[str, int | None], str]] = {}
        for run in live.runs:
            for shard, saved in self._atlas.sources_of(run.key, run.box):
                origins.setdefault(run.group, {})[shard, saved.group] = run.key
        shards = sorted({shard for each in origins.values() for shard, _ in each})
        shards = shards or [self._counterpart(live)]
        pool = [group for shard in shards for group in self._groups(shard)]
        step = _one_step(pool)
        groups = []
        for number, group in enumerate(own):
            # Without parameters on this shard, a group's settings change no update.
            found = self._agreed(origins.get(number, {})) or closest_group(group, pool) or group
            flags = {key: value for key, value in group.items() if key.endswith(EXPERT)}
            groups.append(copy.deepcopy(found) | flags | copy.deepcopy(step))
        return {**self._read(shards[0], "optimizer"), "param_groups": groups}

    def scaler_for(self, live: ShardMap) -> Any:
        """None if none was saved. All shards of one optimizer have the same."""
        shard = self._counterpart(live)
        return self._read(shard, "grad_scaler") if self._has(shard, "grad_scaler") else None

    def _agreed(self, origins: dict[tuple[str, int | None], str]) -> Group | None:
        found = [
            (key, self._groups(shard)[n]) for (shard, n), key in origins.items() if n is not None
        ]
        for key, group in found[1:]:
            first, other = _comparable(found[0][1]), _comparable(group)
            if names := sorted(
                k for k in first.keys() | other.keys() if first.get(k) != other.get(k)
            ):
                raise Unmappable(
                    f"this job has {found[0][0]} and {key} in one parameter group, but they were "
                    f"saved in groups that differ in {', '.join(names)}"
                )
        return found[0][1] if found else None

    def _counterpart(self, live: ShardMap) -> str:
        """A shard at the same place in the chain of optimizers, or else of the first."""

        def distance(shard: ShardMap) -> tuple[bool, str, bool]:
            optimizer = shard.shard.rpartition(".")[0]
            return optimizer != live.shard.rpartition(".")[0], optimizer, not shard.buckets

        return min(self._atlas.maps.values(), key=distance).shard

    def _groups(self, shard: str) -> list[Group]:
        groups: list[Group] = self._read(shard, "optimizer")["param_groups"]
        return groups

    def _has(self, shard: str, name: str) -> bool:
        return _index_key(shard, name) in self._stored.index.storage_data

    def _read(self, shard: str, name: str) -> Any:
        key = _index_key(shard, name)
        if key.fqn not in self._objects:
            if not self._has(shard, name):
                raise Unmappable(f"it lacks {shard}.{name}")
            for _, archive in self._stored.items([key]):
                (self._objects[key.fqn],) = load_archive(archive, to_cpu=False, placeholders=False)
        return self._objects[key.fqn]


def _index_key(shard: str, name: str) -> MetadataIndex:
    return MetadataIndex(f"{shard}.{name}/shard_0_1")


def _one_step(groups: list[Group]) -> dict[str, Any]:
    """The distributed optimizer has one. An empty group may have fallen behind."""
    steps = [group["step"] for group in groups if group.get("step") is not None]
    return {"step": max(steps, key=int)} if steps else {}


def _comparable(group: Group) -> dict[str, Any]:
    return {key: value for key, value in plain(group).items() if not key.endswith(EXPERT)}
