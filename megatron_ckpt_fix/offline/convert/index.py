"""Writes `.metadata`, as the objects of torch.distributed.checkpoint that a load expects."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...runtime.disk.boxes import Box
from ...runtime.disk.stand_ins import StandIn
from .pickling import dump, instance, named
from .tensors import NewTensor

_MODULE = "torch.distributed.checkpoint.metadata"


class Place(NamedTuple):
    file: str
    start: int
    length: int


Places = dict[tuple[str, Box | None], Place]  # By key, and for a tensor also by chunk.


def pickled_index(tensors: Mapping[str, NewTensor], places: Places) -> bytes:
    """The objects are made one at a time, since there may be millions."""

    def entries() -> Iterator[tuple[str, StandIn]]:
        yield from ((key, _tensor(tensor)) for key, tensor in tensors.items())
        yield from ((key, _of("BytesStorageMetadata")) for key, box in places if box is None)

    def positions() -> Iterator[tuple[StandIn, StandIn]]:
        for key, tensor in tensors.items():
            for number, box in enumerate(tensor.chunks):
                index = _of("MetadataIndex", fqn=key, index=number, offset=_size(box.offset))
                yield index, _position(places[key, box])
        for (key, chunk), place in places.items():
            if chunk is None:
                yield _of("MetadataIndex", fqn=key, index=None), _position(place)

    index = _of(
        "Metadata", state_dict_metadata=entries(), planner_data=None, storage_data=positions()
    )
    return dump(index, has_shared_parts=False)[0]


def _tensor(tensor: NewTensor) -> StandIn:
    layout = named("torch.serialization", "_get_layout")("torch.strided")
    contiguous = named(_MODULE, "_MEM_FORMAT_ENCODING")(0)
    properties = named("torch", tensor.dtype), layout, False, contiguous, False
    return _of(
        "TensorStorageMetadata",
        properties=instance(_MODULE, "TensorProperties", properties),
        size=_size(tensor.shape),
        chunks=[
            _of("ChunkStorageMetadata", offsets=_size(box.offset), sizes=_size(box.shape))
            for box in tensor.chunks
        ],
    )


def _position(place: Place) -> StandIn:
    state = {"relative_path": place.file, "offset": place.start, "length": place.length}
    return instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", state)


def _of(name: str, **state: object) -> StandIn:
    return instance(_MODULE, name, state or None)


def _size(numbers: tuple[int, ...]) -> StandIn:
    return named("torch", "Size")(numbers)
