"""Writes `torch_dist` checkpoints with torch's own classes, in shapes that no small job has."""

import io
import itertools
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    data: torch.Tensor
    rank: int = 0


class Sharded(NamedTuple):
    shape: tuple[int, ...]
    pieces: list[Piece]


def cut(tensor: torch.Tensor, *cuts: Sequence[int]) -> Sharded:
    """Into a grid, at those positions along each of the first axes. Two ranks take turns."""
    inner = [*cuts, *[()] * (tensor.dim() - len(cuts))]
    spans = (itertools.pairwise((0, *at, n)) for at, n in zip(inner, tensor.shape, strict=True))
    pieces = [
        Piece(tuple(a for a, _ in box), tensor[tuple(slice(*s) for s in box)].clone(), number % 2)
        for number, box in enumerate(itertools.product(*spans))
    ]
    return Sharded(tuple(tensor.shape), pieces)


def write(folder: Path, entries: Mapping[str, object], common: object = None) -> Path:
    """What is neither a tensor nor `Sharded` becomes an object, as a `ShardedObject` would."""
    folder.mkdir(parents=True)
    listed: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    files: dict[str, io.BytesIO] = {}

    def store(key: metadata.MetadataIndex, value: object, rank: int) -> None:
        name = f"__{rank}_0.distcp"
        file, item = files.setdefault(name, io.BytesIO()), io.BytesIO()
        torch.save(value, item)
        places[key] = _StorageInfo(name, file.tell(), file.write(item.getbuffer()))

    for key, entry in entries.items():
        if isinstance(entry, torch.Tensor):
            entry = Sharded(tuple(entry.shape), [Piece((0,) * entry.dim(), entry)])
        if not isinstance(entry, Sharded):
            listed[key] = metadata.BytesStorageMetadata()
            store(metadata.MetadataIndex(key), [entry], 0)
            continue
        chunks: list[metadata.ChunkStorageMetadata] = []
        for offsets, data, rank in entry.pieces:
            store(metadata.MetadataIndex(key, offsets, len(chunks)), data, rank)
            chunks.append(metadata.ChunkStorageMetadata(torch.Size(offsets), data.shape))
        properties = metadata.TensorProperties(entry.pieces[0].data.dtype)
        listed[key] = metadata.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
    for name, file in files.items():
        (folder / name).write_bytes(file.getbuffer())
    torch.save({} if common is None else common, folder / "common.pt")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(listed, None, places)))
    config = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (folder / "metadata.json").write_text(json.dumps(config))
    return folder
