"""Takes each stored chunk to the tensors that asked for it, with as few copies as can be."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch.distributed.checkpoint.planner import LoadItemType

from ..disk.torch_zip import Archive
from ..paths import INDEX
from .indexed_folder import IndexedFolder
from .read_ahead import read_ahead
from .safe_pickle.unpickling import allocate, load_archive


class TensorTargets(Protocol):
    """The part of torch's `LoadPlanner` that says where each read item goes."""

    def resolve_tensor(self, request: Any, /) -> torch.Tensor: ...

    def commit_tensor(self, request: Any, tensor: torch.Tensor, /) -> None: ...


def read_items(
    stored: IndexedFolder,
    requests: Iterable[Any],
    planner: TensorTargets,
    place_object: Callable[[Any, Archive], None] | None = None,
) -> None:
    """Serves torch's read items. Each stored item is read once, however many ask for it."""
    wanted, index, tensors = defaultdict(list), stored.index, TensorReader(planner)
    for request in requests:
        wanted[request.storage_index].append(request)
    places = {key: index.storage_data[key] for key in wanted}
    with contextlib.closing(read_ahead(stored, places)) as archives:
        for key, archive in archives:
            if place_object and wanted[key][0].type == LoadItemType.BYTE_IO:
                for request in wanted[key]:
                    place_object(request, archive)
            else:
                chunk = index.state_dict_metadata[key.fqn].chunks[key.index]
                tensors.deliver(archive, chunk.sizes, wanted[key])
            del archive  # Before the next is fetched in its place.


class TensorReader:
    def __init__(self, planner: TensorTargets) -> None:
        self._planner = planner
        self._scratch = allocate(0)

    def deliver(self, archive: Archive, shape: torch.Size, requests: list[Any]) -> None:
        stored = None
        for request in requests:
            target = self._planner.resolve_tensor(request).detach()
            if stored is None:
                takes_all = len(requests) == 1 and target.shape == shape
                memory = functools.partial(self._memory, target if takes_all else None)
                stored = load_archive(archive, memory=memory)
                if stored.shape != shape:
                    raise archive.damaged(f"the shape is not the one that {INDEX} gives")
            spans = zip(request.storage_offsets, request.lengths, strict=True)
            part = stored[tuple(slice(start, start + length) for start, length in spans)]
            if part.shape != target.shape:  # copy_ would broadcast.
                raise archive.damaged(f"{part.shape} does not fit {request.dest_index.fqn}")
            if not (_is_plain(target) and part.data_ptr() == target.data_ptr()):
                target.copy_(part)
            elif part.dtype != target.dtype or not part.is_contiguous():
                target.copy_(part.clone())  # It was read into the target, in another layout.
            self._planner.commit_tensor(request, target)

    def _memory(self, target: torch.Tensor | None, size: int) -> torch.Tensor:
        if target is not None and _is_plain(target) and 0 < size == target.nbytes:
            return target.as_strided((target.numel(),), (1,)).view(torch.uint8)
        if len(self._scratch) < size:
            self._scratch = allocate(size)
        return self._scratch[:size]


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
