"""Made-up checkpoints for `convert`, and torch's own reading of what it writes."""

import io
import zipfile

import torch
from commands import refusal, report
from states import MASTER, MEAN, SQUARE, tensors
from support import snapshot
from torch.distributed.checkpoint import FileSystemReader

from megatron_ckpt_fix.runtime.disk import layout_map, sidecar
from megatron_ckpt_fix.runtime.disk.boxes import Box
from megatron_ckpt_fix.runtime.disk.layout_map import Run, ShardMap
from tools.synthetic import Piece, Sharded, cut, write

STATES = {"param": MASTER, "exp_avg": MEAN, "exp_avg_sq": SQUARE}

GROUP = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "step": 100, "is_expert_parallel": False}

HALVES = Box((0, 0), (48, 64)), Box((48, 0), (48, 64))


def shard_name(number, owner=""):
    return f"{owner}optimizer.distributed.dp_group_idx_{number}"


def in_buckets(state, boxes=HALVES, owner="", edges=(1000,)):
    """The entries and maps of `dp_reshardable`, with a shard for each box of "w"."""
    whole = Box.all_of(state["w"].shape)
    weights = [Piece(box.offset, state["w"][box.within(whole)].clone()) for box in boxes]
    entries, maps = {"w": Sharded(whole.shape, weights)}, []
    for number, box in enumerate(boxes):
        name = shard_name(number, owner)
        bucket = f"{name}.gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0"
        for kind, key in STATES.items():
            line = state[key][box.within(whole)].flatten()
            entries[f"{bucket}.{kind}"] = cut(line, [at for at in edges if at < len(line)])
        entries[f"{name}.optimizer/shard_0_1"] = {"param_groups": [dict(GROUP)]}
        entries[f"{name}.per_bucket_numel/shard_0_1"] = [box.size]
        runs = [Run((0, 0), 0, "w", box, 0, False)]
        maps.append(ShardMap(name, {(0, 0): box.size}, {"w": whole.shape}, frozenset(), runs, []))
    return entries, maps


def bucket_common(**others):
    return {"iteration": 100, "optimizer": {"param_state_sharding_type": "dp_reshardable"}} | others


def mapped(folder, entries=None, maps=None, shared=None):
    if entries is None:
        entries, maps = in_buckets(tensors())
    write(folder, entries, shared or bucket_common())
    for shard in maps:
        (folder / layout_map.file_name(shard.shard)).write_bytes(layout_map.encode(shard))
    files = (path for path in folder.iterdir() if path.name != "metadata.json")
    sidecar.write(folder, {path.name: sidecar.describe(path) for path in files})
    return folder


def read_by_torch(folder):
    index, found = FileSystemReader(folder).read_metadata(), {}
    for key, place in index.storage_data.items():
        content = (folder / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(content)).testzip() is None
        value, entry = torch.load(io.BytesIO(content)), index.state_dict_metadata[key.fqn]
        if key.offset is None:
            (found[key.fqn],) = value
            continue
        assert value.shape == entry.chunks[key.index].sizes
        whole = found.setdefault(key.fqn, torch.zeros(entry.size, dtype=entry.properties.dtype))
        whole[Box(key.offset, value.shape).within(Box.all_of(entry.size))] = value
    return found


def same(found, expected):
    def bits(tensor):
        return (
            tensor.dtype,
            tensor.shape,
            tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes(),
        )

    return {k: bits(t) for k, t in found.items()} == {k: bits(t) for k, t in expected.items()}


def converted(source, *flags):
    found = report("convert", source, source.with_name("out"), *flags)
    assert (found["status"], found["findings"]) == (0, []), found
    return source.with_name("out")


def refused(source, *flags):
    """Also that nothing has changed or is left."""
    before = snapshot(source.parent)
    line = refusal("convert", source, source.with_name("out"), *flags)
    assert snapshot(source.parent) == before
    return line
