"""Reads what `megatron_ckpt_fix.pytorch` saves. Both of its layouts get the same keys."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime.disk import pytorch_format
from ...runtime.disk.pytorch_format import FULL, WEIGHTS, Manifest
from ...runtime.disk.torch_zip import Archive
from ...runtime.errors import Damaged
from .. import limits
from ..workers import isolated
from .catalogue import Catalogue, Item, Tensor
from .checkpoint import Checkpoint, Contents, OpenedChunk, read_contents
from .dtypes import DTYPES
from .leaves import KeyPath, View, checked_sizes

_SETTINGS = "optimizer.settings"
_SAFETENSORS_DTYPES = {
    **{f"{k[0].upper()}{n}": f"{k}{n}" for k in ("float", "int", "uint") for n in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class _Run(NamedTuple):
    """One tensor's bytes in a file. It serves as the `Records` of a single record."""

    path: Path
    start: int
    size: int
    crc: int
    view: View

    @property
    def records(self) -> dict[str, None]:
        return {self.view.record: None}

    def position_of(self, name: str) -> int:
        return self.start

    def size_of(self, name: str) -> int:
        return self.size

    def verify(self, names: Iterable[str]) -> None:
        """It has no other records."""

    def check_crc(self, name: str, crc: int) -> None:
        if crc != self.crc:
            raise Damaged(f"{self.path} is damaged: {name!r} fails its CRC-32")


class _Plain(Checkpoint):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._manifest, self.format = manifest, f"pytorch-{manifest.layout}"
        self._runs: dict[str, _Run] = {}
        super().__init__(folder)

    def open_chunk(self, chunk: Item) -> OpenedChunk:
        if run := self._runs.get(chunk.key):
            return OpenedChunk(run, self.file(chunk.file).raw.fileno(), run.view)
        return super().open_chunk(chunk)

    def contents(self, item: Item, archive: Archive) -> Contents:
        leaves, names = read_contents(archive)
        if item.key == _SETTINGS:  # Without what is listed among the tensors.
            leaves = {p: None if _is_large(p, leaf) else leaf for p, leaf in leaves.items()}
        return Contents(leaves, names)

    def _catalogue(self) -> Catalogue:
        layout, ranks, files = self._manifest
        keys = {
            pytorch_format.OPTIMIZER[layout]: _SETTINGS,
            pytorch_format.SCHEDULER: "scheduler",
            pytorch_format.SCALER: "grad_scaler",
        }
        for rank in range(min(ranks, len(files))):
            keys[pytorch_format.rank_file(rank)] = f"rank_state/shard_{rank}_{ranks}"
        objects = {k: self._whole_file(n)._replace(key=k) for n, k in keys.items() if n in files}
        if layout != FULL:
            return super()._catalogue()._replace(objects=objects)
        self._runs = isolated(self._weights, self.folder / WEIGHTS)
        if _SETTINGS in objects:
            self._runs |= isolated(self._moments, objects[_SETTINGS])
        return Catalogue(
            {key: _tensor(key, run) for key, run in self._runs.items()}, objects, set()
        )

    def _weights(self, path: Path) -> dict[str, _Run]:
        file = self.file(WEIGHTS)
        if self.stored.sidecar:
            self.stored.sidecar.check_file(WEIGHTS)
        header, runs = pytorch_format.safetensors_header(file.raw), {}
        try:
            entries = json.loads(header[8:])
            checksums = json.loads(entries.pop("__metadata__")[pytorch_format.CHECKSUMS])
            for name, entry in entries.items():
                (start, stop), shape = (
                    checked_sizes(entry["data_offsets"]),
                    checked_sizes(entry["shape"]),
                )
                view = View(name, _dtype(entry["dtype"]), 0, shape, _row_strides(shape))
                if view.bytes_needed != stop - start:
                    raise ValueError(f"the size of {name!r} is not that of its shape")
                run = _Run(path, len(header) + start, stop - start, checksums[name], view)
                runs[pytorch_format.weight_key(name)] = run
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(f"{path} is damaged: its header is garbled ({error!r})") from None
        return runs

    def _moments(self, item: Item) -> dict[str, _Run]:
        archive, runs = self.open(item).archive, {}
        for path, view in read_contents(archive).leaves.items():
            if _is_large(path, view):
                _, size, crc, _ = archive.records[view.record]
                run = _Run(
                    self.folder / item.file, archive.position_of(view.record), size, crc, view
                )
                runs[pytorch_format.state_key(*path[1:])] = run
        return runs


def open_plain(folder: Path) -> Checkpoint | None:
    manifest = pytorch_format.read_manifest(folder)
    return _Plain(folder, manifest) if manifest else None


def _is_large(path: KeyPath, leaf: Any) -> bool:
    is_state = len(path) == 3 and path[0] not in ("param_groups", "others")
    return is_state and isinstance(leaf, View) and bool(leaf.shape)


def _tensor(key: str, run: _Run) -> Tensor:
    shape = run.view.shape
    chunk = Item(run.path.name, run.start, run.size, key, (0,) * len(shape), shape)
    return Tensor(key, run.view.dtype, shape, [chunk])


def _dtype(code: str) -> str:
    if (name := _SAFETENSORS_DTYPES.get(code)) not in DTYPES:
        raise limits.PastLimit(f"tensors of the type {str(code)[:40]!r} cannot be read")
    return str(name)


def _row_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for length in shape[:0:-1]:
        strides.insert(0, strides[0] * length)
    return tuple(strides[: len(shape)])
