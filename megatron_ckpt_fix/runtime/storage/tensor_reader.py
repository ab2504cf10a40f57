"""Takes each stored chunk to the tensors that asked for it, with as few copies as can be."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.checkpoint.planner import LoadItemType

from ..disk.torch_zip import Archive
from ..host_view import host_view
from ..paths import INDEX
from .destinations import Peek, bytes_of, find_destinations, is_plain
from .indexed_folder import IndexedFolder
from .read_ahead import read_ahead
from .safe_pickle.unpickling import allocate, load_archive, require_byte_order

_ALIGNMENT = 16  # What the widest dtype needs.


class TensorTargets(Protocol):
    """The part of torch's `LoadPlanner` that says where each read item goes."""

    def resolve_tensor(self, request: Any, /) -> torch.Tensor: ...

    def commit_tensor(self, request: Any, tensor: torch.Tensor, /) -> None: ...


class _Form(NamedTuple):
    """A tensor that is all of its record, in order."""

    record: str
    size: int
    dtype: torch.dtype
    shape: torch.Size


def read_items(
    stored: IndexedFolder,
    requests: Iterable[Any],
    planner: TensorTargets,
    place_object: Callable[[Any, Archive], None] | None = None,
    peek: Peek | None = None,
) -> None:
    """Serves torch's read items. Each stored item is read once, however many ask for it.

    With `peek`, a target may have been filled by the time that the planner is asked for it.
    """
    wanted, index, tensors = defaultdict(list), stored.index, TensorReader(planner)
    for request in requests:
        wanted[request.storage_index].append(request)
    places = {key: index.storage_data[key] for key in wanted}
    destinations = find_destinations(index, places, wanted, peek) if peek else None
    with contextlib.closing(read_ahead(stored, places, None, destinations)) as archives:
        for key, archive in archives:
            asking = wanted[key]
            if place_object and asking[0].type == LoadItemType.BYTE_IO:
                for request in asking:
                    place_object(request, archive)
            else:
                chunk = index.state_dict_metadata[key.fqn].chunks[key.index]
                tensors.deliver(archive, chunk.sizes, asking)
            del archive  # Before the next is fetched in its place.


class TensorReader:
    def __init__(self, planner: TensorTargets) -> None:
        self._planner = planner
        self._scratch = allocate(0)
        self._forms: dict[bytes, _Form] = {}  # By their pickle, which equal shards have in common.

    def deliver(self, archive: Archive, shape: torch.Size, requests: list[Any]) -> None:
        stored = None
        for request in requests:
            target = self._planner.resolve_tensor(request).detach()
            if stored is None:
                takes_all = len(requests) == 1 and target.shape == shape and is_plain(target)
                stored = self._load(archive, target if takes_all else None)
                if stored.shape != shape:
                    raise archive.damaged(f"the shape is not the one that {INDEX} gives")
            part = _part_of(stored, request)
            if part.shape != target.shape:  # copy_ would broadcast.
                raise archive.damaged(f"{part.shape} does not fit {request.dest_index.fqn}")
            if not (is_plain(target) and 0 <= part.data_ptr() - target.data_ptr() < target.nbytes):
                target.copy_(part)
            elif part.dtype != target.dtype or not is_plain(part):
                target.copy_(part.clone())  # It was read into the target, in another layout.
            self._planner.commit_tensor(request, target)

    def _load(self, archive: Archive, target: torch.Tensor | None) -> Any:
        """It may lie in the target, or in memory that the next item will use."""
        pickled = archive.read("data.pkl")
        if (form := self._forms.get(pickled)) and archive.size_of(form.record) == form.size:
            require_byte_order(archive)
            return self._fetch(archive, form.record, target).view(form.dtype).view(form.shape)
        fetched: dict[str, torch.Tensor] = {}
        stored = load_archive(
            archive, first=lambda name: fetched.setdefault(name, self._fetch(archive, name, target))
        )
        for name, content in fetched.items():
            if _is_all_of(stored, content):
                self._forms[pickled] = _Form(name, len(content), stored.dtype, stored.shape)
        return stored

    def _fetch(self, archive: Archive, name: str, target: torch.Tensor | None) -> torch.Tensor:
        if record := archive.at_hand.get(name):
            content = torch.frombuffer(record, dtype=torch.uint8)
            if content.data_ptr() % _ALIGNMENT == 0:
                return content
        size = archive.size_of(name)
        if target is not None and 0 < size == target.nbytes:
            content = bytes_of(target)
        else:
            if len(self._scratch) < size:
                self._scratch = allocate(size)
            content = self._scratch[:size]
        archive.read_into(name, host_view(content).data)
        return content


def _part_of(stored: Any, request: Any) -> Any:
    if request.lengths == stored.shape and not any(request.storage_offsets):
        return stored
    spans = zip(request.storage_offsets, request.lengths, strict=True)
    return stored[tuple(slice(start, start + length) for start, length in spans)]


def _is_all_of(tensor: Any, content: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return False
    is_there = is_plain(tensor) and tensor.data_ptr() == content.data_ptr()
    return is_there and 0 < tensor.nbytes == content.nbytes
