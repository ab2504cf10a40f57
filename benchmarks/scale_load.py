"""What a load adds to stock's on one rank of a large job, from a made-up index and sidecar.

Each rank has saved 100 chunks of 1,000 tensors. This rank loads one chunk of every tensor, so only
those are on disk. Stock unpickles the index once here, as it does in the releases that do so least.
"""

import gc
import io
import json
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from measuring import forget_peak, peak_megabytes, resident_megabytes
from simulated_ranks import forked
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, _StorageInfo
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megatron_ckpt_fix.runtime.disk import sidecar
from megatron_ckpt_fix.runtime.paths import COMMON, CONFIG, INDEX
from megatron_ckpt_fix.runtime.storage import load
from megatron_ckpt_fix.runtime.storage.interrupted_saves import finish_save_once

_Cost = tuple[float, float]

_TENSORS, _ENTRIES = 1000, 100
_STAGES = _TENSORS // _ENTRIES
_ROWS, _COLUMNS = 4, 8


def measure(ranks: int, folder: Path) -> dict[str, _Cost]:
    """CPU seconds and peak megabytes over stock's, by row. Below zero, ours are fewer."""
    folder = folder / f"load-{ranks}"
    forked(_write, ranks, folder)
    stock = forked(_cost, _load_as_stock, folder)
    unsealed = forked(_cost, _load_as_ours, folder)
    forked(_seal, ranks, folder)
    sealed = forked(_cost, _load_as_ours, folder)
    return {
        "load of our checkpoint": (sealed[0] - stock[0], sealed[1] - stock[1]),
        "load of stock's checkpoint": (unsealed[0] - stock[0], unsealed[1] - stock[1]),
    }


def _cost(work: Callable[[Path], object], folder: Path) -> _Cost:
    forget_peak()
    megabytes, start = resident_megabytes(), time.process_time()
    _kept = work(folder)  # Both would take as long to free the index.
    return time.process_time() - start, peak_megabytes() - megabytes


def _load_as_stock(folder: Path) -> object:
    torch.load(folder / COMMON)
    return _read_tensors(FileSystemReader(folder))


def _load_as_ours(folder: Path) -> object:
    """The calls that the fixes put into `dist_checkpointing.load`."""
    finish_save_once(folder)
    load.refuse_damaged_config(folder)
    with load.load_begun(folder, None, validating=True):
        load.read_common_file(folder)
    with load.refusals_shared(None, validating=True):
        return _read_tensors(load.CheckedReader(folder))


def _read_tensors(reader: FileSystemReader) -> object:
    index, planner = reader.read_metadata(), DefaultLoadPlanner(flatten_state_dict=False)
    state = {key: torch.zeros(_ROWS, _COLUMNS) for key in index.state_dict_metadata}
    planner.set_up_planner(state, index)
    reader.set_up_storage_reader(index, is_coordinator=False)
    entries: Any = index.state_dict_metadata.items()
    items = [
        item
        for key, entry in entries
        for item in create_read_items_for_chunk_list(key, entry, entry.chunks[:1])
    ]
    reader.read_data(LoadPlan(items), planner).wait()
    assert len(items) == _TENSORS and all(tensor.all() for tensor in state.values())
    return index


def _write(ranks: int, folder: Path) -> None:
    gc.disable()
    folder.mkdir(parents=True)
    torch.save(torch.ones(_ROWS, _COLUMNS), item := io.BytesIO())
    length, shape = item.tell(), (ranks // _STAGES * _ROWS, _COLUMNS)
    listed: dict[str, Any] = {}
    places = {}
    for rank in range(ranks):
        number, stage = divmod(rank, _STAGES)
        file = _file_of(rank)
        if number == 0:
            (folder / file).write_bytes(item.getvalue() * _ENTRIES)
        for entry in range(_ENTRIES):
            # As in a real index, each rank has sent a string of its own.
            key, at = f"decoder.layers.{stage}.mlp.linear_fc.weight{entry}", (number * _ROWS, 0)
            if key not in listed:
                properties = metadata.TensorProperties(torch.float32)
                listed[key] = metadata.TensorStorageMetadata(properties, torch.Size(shape), [])
            chunk = metadata.ChunkStorageMetadata(torch.Size(at), torch.Size((_ROWS, _COLUMNS)))
            listed[key].chunks.append(chunk)
            place = _StorageInfo(file, entry * length, length)
            places[metadata.MetadataIndex(key, at, number)] = place
    with open(folder / INDEX, "wb") as index:
        pickle.dump(metadata.Metadata(listed, None, places), index)
    torch.save({}, folder / COMMON)
    (folder / CONFIG).write_text(json.dumps({"sharded_backend": "torch_dist"}))


def _seal(ranks: int, folder: Path) -> None:
    files = dict.fromkeys(map(_file_of, range(ranks)), sidecar.describe(folder / _file_of(0)))
    sidecar.write(folder, files | {n: sidecar.describe(folder / n) for n in (INDEX, COMMON)})


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"
