"""The files of a job of thousands of ranks, made up without the job."""

import io
import os
import pickle
import random

import numpy
import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megatron_ckpt_fix.runtime.disk import guard_record, sidecar
from tools.synthetic import write

ITEMS = 100  # That each rank writes.
STREAMS = "python", "numpy", "torch", "device", "data-parallel", "model-parallel", "expert-parallel"


def checkpoint(folder, ranks, ranks_per_tensor=1000):
    """Each rank has two files, which are all links to one."""
    write(folder, {}, {"iteration": 1})
    torch.save(torch.ones(1, 1), item := io.BytesIO())
    length, names = item.tell(), [f"__{r}_{n}.distcp" for r in range(ranks) for n in range(2)]
    (folder / names[0]).write_bytes(item.getvalue() * (ITEMS // 2))
    for name in names[1:]:
        os.link(folder / names[0], folder / name)
    listed, places = {}, {}
    properties = metadata.TensorProperties(torch.float32)
    for first in range(0, ranks, ranks_per_tensor):
        for number in range(ITEMS):
            key, chunks = f"layers.{first}.w{number}", []
            for row in range(ranks_per_tensor):
                at, name = torch.Size((row, 0)), names[2 * (first + row) + number % 2]
                chunks.append(metadata.ChunkStorageMetadata(at, torch.Size((1, 1))))
                place = _StorageInfo(name, number // 2 * length, length)
                places[metadata.MetadataIndex(key, at, row)] = place
            shape = torch.Size((ranks_per_tensor, 1))
            listed[key] = metadata.TensorStorageMetadata(properties, shape, chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(listed, None, places)))
    described = dict.fromkeys(names, sidecar.describe(folder / names[0]))
    described |= {name: sidecar.describe(folder / name) for name in (".metadata", "common.pt")}
    sidecar.write(folder, described)
    streams = {name: [[f"{rank:016x}"] for rank in range(ranks)] for name in STREAMS}
    record = {"ranks": ranks, "tensors": {}, "facts": [], "random": streams}
    guard_record.write(folder, folder / ".metadata", record)
    return folder


def streams_of_version_1(ranks):
    """The loop's entry, where every stream of every rank differs from the first one's."""

    def entry(rank):
        of_device = [torch.zeros(16, dtype=torch.uint8) for _ in range(4)]
        return {
            "random_rng_state": random.Random(rank).getstate(),
            "np_rng_state": numpy.random.RandomState(rank).get_state(),
            "torch_rng_state": torch.Generator().manual_seed(rank).get_state(),
            "cuda_rng_state": of_device.pop(),
            "rng_tracker_states": dict(zip(STREAMS[4:], of_device, strict=True)),
        }

    differences = {rank: entry(rank) for rank in range(1, ranks)}
    record = {"version": 1, "world_size": ranks, "first": entry(0), "differences": differences}
    return [entry(0) | {"ckpt_fix_rank_streams": record}]


def tokenizer(entries):
    """As a byte-pair tokenizer keeps its vocabulary: in both directions, and with its merges."""
    words = [f"w{number:x}" for number in range(entries)]
    return {
        "encoder": {word: number for number, word in enumerate(words)},
        "decoder": dict(enumerate(words)),
        "merges": [(word, words[number // 2]) for number, word in enumerate(words)],
    }
