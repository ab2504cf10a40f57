"""Copies from the saved buckets into this rank's, reading each chunk that it needs once."""

import bisect
import contextlib
import functools
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from ...disk.atlas import Atlas
from ...disk.boxes import Box, overlaps
from ...disk.layout_map import BucketKey, Run, bucket_keys
from ...disk.torch_zip import Archive
from ...paths import INDEX
from ..indexed_folder import IndexedFolder
from ..read_ahead import read_ahead
from ..safe_pickle.unpickling import load_outline
from .refusals import Unmappable

_WINDOW = 4 << 20  # A chunk can be larger than all that a rank keeps, so it is read in parts.
_SHARE_HELD = 10  # What is read ahead is at most this part of the state.


class _Need(NamedTuple):
    source: Run
    wanted: Box
    target: torch.Tensor  # It has the shape of `wanted`.


class Transfer:
    def __init__(self, stored: IndexedFolder) -> None:
        self._stored = stored
        self._tensors = stored.index.state_dict_metadata
        self._keys = bucket_keys(self._tensors)
        self._chunks = functools.cache(self._chunks_of)
        self._needs: dict[tuple[str, int, int], list[_Need]] = defaultdict(list)
        self._beyond: list[torch.Tensor] = []
        self._bytes = 0

    def plan(self, atlas: Atlas, run: Run, state: str, start: int, tensor: torch.Tensor) -> None:
        """The tensor is to hold that state of the bucket's elements from `start` on."""
        skipped = start - run.start
        for first, wanted in run.box.blocks(skipped, skipped + len(tensor)):
            target = tensor.detach()[first - skipped :][: wanted.size].view(wanted.shape)
            self._bytes += target.nbytes
            if wanted.shared_with(Box.all_of(atlas.shapes[run.key])) != wanted:
                self._beyond.append(target)
            for shard, source in atlas.sources_of(run.key, wanted):
                key = self._key_of(atlas, BucketKey(shard, source.bucket, state), tensor.dtype)
                self._add(key, _Need(source, wanted, target))

    def read(self) -> None:
        for target in self._beyond:  # As Megatron does for the rows that a vocabulary has gained.
            target.zero_()
        chunks = {MetadataIndex(key, [start]): (key, start, n) for key, start, n in self._needs}
        places = {key: self._stored.index.storage_data[key] for key in chunks}
        window = memoryview(bytearray(_WINDOW))
        archives = read_ahead(self._stored, places, self._bytes // _SHARE_HELD)
        with contextlib.closing(archives):
            for key, archive in archives:
                self._deliver(archive, chunks[key], window)
                del archive  # Before the next is fetched in its place.

    def files(self) -> set[str]:
        places = self._stored.index.storage_data
        return {str(places[MetadataIndex(key, [at])].relative_path) for key, at, _ in self._needs}

    def _key_of(self, atlas: Atlas, parts: BucketKey, dtype: torch.dtype) -> str:
        if parts not in self._keys:
            raise Unmappable(f"it lacks this optimizer's state {parts.state!r}")
        key = self._keys[parts]
        saved = self._tensors[key]
        if tuple(saved.size) != (atlas.maps[parts.shard].buckets[parts.bucket],):
            raise Unmappable(f"{key} is not of the size that its map gives")
        if saved.properties.dtype.is_floating_point != dtype.is_floating_point:
            raise Unmappable(
                f"its {parts.state!r} is {saved.properties.dtype}, and this job's is {dtype}, as "
                "after a change of store_param_remainders"
            )
        return key

    def _add(self, key: str, need: _Need) -> None:
        chunks, run, found = self._chunks(key), need.source, 0
        first = max(bisect.bisect_left(chunks, (run.start + 1,)) - 1, 0)
        for start, count in chunks[first : bisect.bisect_left(chunks, (run.start + run.box.size,))]:
            parts = overlaps(run.box, start - run.start, start + count - run.start, need.wanted)
            if size := sum(part.size for _, _, part in parts):
                self._needs[key, start, count].append(need)
                found += size
        if found != run.box.shared_with(need.wanted).size:
            raise Unmappable(f"it lacks a part of {key}")

    def _chunks_of(self, key: str) -> list[tuple[int, int]]:
        return sorted((each.offsets[0], each.sizes[0]) for each in self._tensors[key].chunks)

    def _deliver(self, archive: Archive, chunk: tuple[str, int, int], window: memoryview) -> None:
        _, start, count = chunk
        outline, records = load_outline(archive), archive.storages()
        is_tensor = isinstance(outline, torch.Tensor) and len(records) == 1
        if not (is_tensor and outline.shape == (count,) and outline.is_contiguous()):
            raise archive.damaged(f"the shape is not the one that {INDEX} gives")
        at = start - outline.storage_offset()
        if at + archive.size_of(records[0]) // outline.element_size() < start + count:
            raise archive.damaged("a tensor is larger than its record")
        for content in archive.stream(records[0], window):
            values = torch.frombuffer(content, dtype=outline.dtype)
            first, stop = max(at, start), min(at + len(values), start + count)
            for run, wanted, target in self._needs[chunk]:
                for span, block, part in overlaps(
                    run.box, first - run.start, stop - run.start, wanted
                ):
                    held = values[span.start + run.start - at :][: block.size].view(block.shape)
                    target[part.within(wanted)].copy_(held[part.within(block)])
            at += len(values)
