"""Small training states to write with tools.synthetic, and ways to spoil them."""

import argparse
import itertools
import math

import torch

from megatron_ckpt_fix.runtime.disk import sidecar
from tools.synthetic import Piece, Sharded, cut, write

MASTER, MEAN, SQUARE = (f"optimizer.state.{s}.w" for s in ("param", "exp_avg", "exp_avg_sq"))
BUCKET = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0."


def random(*shape, seed=0):
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def common(steps=(100,), iteration=100, format="fully_reshardable", **arguments):
    settings = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8}
    groups = [settings | {"step": step} for step in steps]
    optimizer = {"optimizer": {"param_groups": groups}, "param_state_sharding_type": format}
    return {"iteration": iteration, "optimizer": optimizer, "args": argparse.Namespace(**arguments)}


def tensors(dtype=torch.bfloat16, shape=(96, 64)):
    master = random(*shape)
    return {
        "w": master.to(dtype, copy=True),
        MASTER: master,
        MEAN: random(*shape, seed=1),
        SQUARE: master**2,
    }


def stale(dtype=torch.bfloat16, by=1e-3):
    """The second rank's share is where it was before the last update."""
    state = tensors(dtype)
    state["w"][48:] = (state[MASTER] + by * state[MEAN].sign())[48:].to(dtype)
    return state


def save(folder, state=None, shared=None, **objects):
    """On two ranks."""
    state = tensors() if state is None else state
    entries = {key: cut(t, [len(t) // 2]) if torch.is_tensor(t) else t for key, t in state.items()}
    return write(folder, entries | objects, common() if shared is None else shared)


def bucket(params, ranks, filler=0.0):
    """Laid out as Megatron does it, for sizes that its models do not have."""
    values, edges = [], {0}
    for param in params:
        values += [filler] * (-len(values) % 64)
        edges |= {len(values), len(values) + param.numel()}
        values += param.flatten().tolist()
    unit = math.lcm(128, ranks)
    share = math.ceil(len(values) / unit) * unit // ranks
    starts = sorted(edges.union(range(0, len(values), share)))
    line = torch.tensor(values)
    spans = itertools.pairwise(starts)
    return Sharded((len(line),), [Piece((a,), line[a:b].clone(), a // share) for a, b in spans])


def seal(folder):
    names = [".metadata", "common.pt", *(file.name for file in folder.glob("*.distcp"))]
    sidecar.write(folder, {name: sidecar.describe(folder / name) for name in names})
    return folder


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
