"""Loads `dp_reshardable` state that was saved on another layout, through the saved maps.

A shard whose map equals the saved one stays in Megatron's request, and is loaded as on stock. The
others are taken out of it, and filled in once Megatron has loaded the rest.
"""

import bisect
import functools
from collections import defaultdict
from typing import Any

from ... import kinds
from ...collectives import all_reduce_flags, broadcast_from_rank_0, size
from ...disk import layout_map
from ...disk.atlas import Atlas, owner_of
from ...disk.layout_map import ShardMap, parse_key
from ...errors import Damaged
from ...log import log_note, log_warning
from ...paths import INDEX, AnyPath
from ..load import begun_context, errors_shared_for
from ..provenance import note_origin
from .likeness import has_moved, may_suit_stock
from .live_maps import State, is_main, map_of, parts_in
from .model_entries import entries_in
from .refusals import NO_MAP, Unmappable, Unmapped, obstacle, refusal
from .settings import SavedSettings
from .transfer import Transfer

_OWN_SIZES = "per_bucket_numel", "per_bucket_numel_unpadded"
_ABSENT = object()


class MappedLoad:
    """Every rank of a load makes one. Megatron loads `request`, and `read` gives the rest."""

    def __init__(
        self,
        template: Any,
        checkpoint: AnyPath,
        strategy: Any,
        strict: Any,
        validating: bool,
        group: Any = None,
    ) -> None:
        self.request = template
        self._checkpoint, self._is_active = checkpoint, False
        self._sharing = functools.partial(errors_shared_for, strategy, validating, group)
        self._is_lenient = getattr(strict, "value", strict).startswith(("log", "return", "ignore"))
        self._values: dict[int, Any] = {}  # By the id of the entry that each stands for.
        self._transfers: list[Transfer] = []
        if not (context := begun_context()):
            return
        self._context, self._stored = context, context.stored
        self._names = layout_map.names_in(self._stored)
        parts, is_whole_job = parts_in(template), validating and size(group) == size()
        # The ranks that would save a map speak for their shards.
        speaking = [part for part in parts if is_main(part["optimizer"])]
        if is_whole_job and not any(all_reduce_flags(bool(self._strangers(speaking)))):
            return
        self._is_active, self._is_whole_job = True, is_whole_job
        strangers = self._strangers(parts)
        # Every rank opening every shard's file would swamp a parallel file system.
        files = broadcast_from_rank_0(self._read_files) if is_whole_job else None
        with self._sharing():
            if strangers and (self._stored.folder / INDEX).exists():
                self._plan(strangers, self._read_files() if files is None else files)
        if self._values:
            self._split(template)

    def without_buckets(self, stored: dict[str, Any] | None) -> dict[str, Any] | None:
        """For a strict load: what is read through the maps must not count as left over."""
        if not (stored and self._is_active and self._names):
            return stored
        asked = {entry.key for entry in entries_in(self.request)}
        return {
            name: entry
            for name, entry in stored.items()
            if entry.key in asked or "optimizer.distributed.dp_group_idx_" not in entry.key
        }

    def read(self) -> dict[Any, Any]:
        if not self._is_active:
            return {}
        with self._sharing(), self._context.explained():
            for transfer in self._transfers:
                self._context.watch.note(transfer.files())
                transfer.read()
                self._context.require_one_save()
        if not self._values:
            return {}
        from megatron.core.dist_checkpointing import dict_utils

        note_origin(self._checkpoint, is_resume=True)  # The request shows no optimizer.
        log_note("the optimizer's state was saved on another layout, and is mapped to this job's")
        values = self._values
        got, _ = dict_utils.extract_matching_values(
            self._own, lambda e: values[id(e)] is not _ABSENT
        )
        loaded: dict[Any, Any] = dict_utils.dict_list_map_outplace(lambda e: values[id(e)], got)
        return loaded

    def _strangers(self, parts: list[State]) -> list[tuple[State, ShardMap]]:
        described = ((part, map_of(part)) for part in parts)
        return [(part, live) for part, live in described if live and not self._is_as_saved(live)]

    def _is_as_saved(self, live: ShardMap) -> bool:
        name = layout_map.file_name(live.shard)
        try:
            return name in self._names and layout_map.read(self._stored, name).is_laid_out_like(
                live
            )
        except (Damaged, OSError):  # `_plan` says so.
            return False

    def _read_files(self) -> dict[str, bytes] | str:
        """Or why they cannot be read. That stops no load on the layout that saved them."""
        try:
            return {name: self._stored.read(name) for name in self._names}
        except (Damaged, OSError) as error:
            return str(error)

    def _plan(self, strangers: list[tuple[State, ShardMap]], files: dict[str, bytes] | str) -> None:
        saved: dict[str, list[ShardMap]] = defaultdict(list)
        flaw = files if isinstance(files, str) else ""
        try:
            for name, content in {}.items() if isinstance(files, str) else files.items():
                shard = layout_map.decode(content, self._stored.folder / name)
                saved[owner_of(shard.shard)].append(shard)
        except Damaged as error:
            flaw = str(error)
        atlases = {} if flaw else {owner: Atlas(maps) for owner, maps in saved.items()}
        try:
            with self._context.explained():
                for part, live in strangers:
                    self._plan_shard(part, live, atlases.get(owner_of(live.shard)), flaw)
        except Unmappable as cause:
            raise refusal(self._checkpoint, cause) from None
        if flaw:
            log_warning(f"{flaw}. So it resumes only on the layout that saved it", kinds.STORAGE)

    def _plan_shard(self, part: State, live: ShardMap, atlas: Atlas | None, flaw: str) -> None:
        if not atlas:
            if not may_suit_stock(live, self._stored.index, self._is_lenient):
                raise Unmapped(flaw or NO_MAP)
        elif not (cause := obstacle(live, atlas)):
            self._take(part, live, atlas)
        elif not self._suits_stock(part, live, atlas.maps.get(live.shard)):
            raise Unmappable(cause)

    def _suits_stock(self, part: State, live: ShardMap, saved: ShardMap | None) -> bool:
        if not saved or saved.buckets != live.buckets:
            return False
        # Without expert parallelism, expert TP gives one shard's ranks different boxes.
        speaks = self._is_whole_job or is_main(part["optimizer"])
        return not (speaks and has_moved(live, saved, self._stored.index))

    def _take(self, part: State, live: ShardMap, atlas: Atlas) -> None:
        settings, transfer = SavedSettings(self._stored, atlas), Transfer(self._stored)
        own = part["optimizer"]
        self._values[id(own)] = settings.optimizer_for(live, own.data["param_groups"])
        if scaler := part.get("grad_scaler"):
            self._values[id(scaler)] = settings.scaler_for(live) or _ABSENT
        runs = sorted(live.runs)
        for entry in entries_in(part["param_state"]):
            if key := parse_key(entry.key):
                (start,) = entry.global_offset
                first = max(bisect.bisect_left(runs, (key.bucket, start + 1)) - 1, 0)
                stop = bisect.bisect_left(runs, (key.bucket, start + len(entry.data)))
                for run in runs[first:stop]:
                    if run.bucket == key.bucket:
                        transfer.plan(atlas, run, key.state, start, entry.data)
            if key or entry.key.rpartition(".")[2] in _OWN_SIZES:
                self._values[id(entry)] = entry.data
        self._transfers.append(transfer)

    def _split(self, template: Any) -> None:
        from megatron.core.dist_checkpointing.dict_utils import extract_matching_values

        self._own, self.request = extract_matching_values(template, lambda e: id(e) in self._values)
