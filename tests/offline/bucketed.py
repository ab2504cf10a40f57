"""A GPT's `dp_reshardable` checkpoint on any layout, with its true maps, and without Megatron.

The values depend on the model alone, so two layouts of one model hold the same state.
"""

import dataclasses
import itertools
import zlib
from collections import defaultdict
from typing import NamedTuple

import torch
from states import bucket, common, random, seal

from megatron_ckpt_fix.runtime.disk import layout_map, sidecar
from megatron_ckpt_fix.runtime.disk.boxes import Box
from megatron_ckpt_fix.runtime.disk.layout_map import Run, ShardMap, Unplaced
from tools.synthetic import Piece, Sharded, write

STATES = ("param", "exp_avg", "exp_avg_sq")
HIDDEN, RATE, STEP = 8, 1e-4, 100
EMBEDDING = "embedding.word_embeddings.weight"
LAYER = "decoder.layers."
QKV, FC1 = f"{LAYER}self_attention.linear_qkv.weight", f"{LAYER}mlp.linear_fc1.weight"
Q_NORM, K_NORM = (f"{LAYER}self_attention.{name}_layernorm.weight" for name in "qk")


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int = 2
    experts: int = 0
    gated: bool = True
    biases: bool = False
    tied: bool = False
    fused: bool = False  # Transformer Engine's order of the norms and of the experts.
    alike: tuple[str, ...] = ("norm", "bias")  # Those with these words in their keys are untrained.
    frozen: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()
    backwards: bool = False  # A layer registers its parts in the opposite order.
    dtype: torch.dtype = torch.bfloat16


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1
    virtual: int = 1
    bucket_size: int = 10**9


class Param(NamedTuple):
    key: str
    shape: tuple[int, ...]  # Of the whole tensor.
    stacked: tuple[int, ...] = ()  # Its layer and its expert.
    axis: int | None = None  # Along which the tensor-parallel ranks divide it.
    halves: int = 1

    def boxes(self, rank, ranks):
        shape = list(self.shape[len(self.stacked) :])
        offset, ones = [0] * len(shape), (1,) * len(self.stacked)
        if self.axis is not None:
            shape[self.axis] //= ranks * self.halves
        for half in range(self.halves):
            if self.axis is not None:
                offset[self.axis] = (half * ranks + rank) * shape[self.axis]
            yield Box((*self.stacked, *offset), (*ones, *shape))


def _layer(model, number, experts):
    def param(name, shape, axis=None, halves=1, expert=()):
        stack = (model.layers, model.experts)[: 1 + len(expert)]
        return Param(LAYER + name, (*stack, *shape), (number, *expert), axis, halves)

    def linear(name, rows, columns, axis, halves=1, expert=()):
        bias = param(f"{name}.bias", [rows], None if axis else 0, halves, expert)
        weight = param(f"{name}.weight", [rows, columns], axis, halves, expert)
        return [weight, bias][: 1 + model.biases]

    def norm(name):
        return [param(name + kind, [HIDDEN]) for kind in ("weight", "bias")][: 1 + model.biases]

    def mlp(name, expert=()):
        halves = 1 + model.gated
        first = linear(f"{name}linear_fc1", 40 * halves, HIDDEN, 0, halves, expert)
        return first, linear(f"{name}linear_fc2", HIDDEN, 40, 1, 1, expert)

    parts = [norm("self_attention.linear_qkv.layer_norm_")]
    parts.insert(not model.fused, linear("self_attention.linear_proj", HIDDEN, HIDDEN, 1))
    parts.append(linear("self_attention.linear_qkv", 3 * HIDDEN, HIDDEN, 0))
    parts += [norm(f"self_attention.{name}_layernorm.") for name in "qk"]
    parts.append(norm("mlp.linear_fc1.layer_norm_"))
    if model.experts:
        mlps = [mlp("mlp.experts.experts.", (expert,)) for expert in experts]
        parts.append([param("mlp.router.weight", [model.experts, HIDDEN])])
        parts += itertools.chain(*(zip(*mlps, strict=True) if model.fused else mlps))
    else:
        parts += mlp("mlp.")
    return list(itertools.chain(*(parts[::-1] if model.backwards else parts)))


def _params(model, chunk, chunks, experts):
    """Those of one virtual stage, in the order in which they are registered."""
    found = [Param(EMBEDDING, (64, HIDDEN), axis=0)] * (chunk == 0)
    for number in range(chunk * model.layers // chunks, (chunk + 1) * model.layers // chunks):
        found += _layer(model, number, experts)
    if chunk == chunks - 1:
        found.append(Param("decoder.final_layernorm.weight", (HIDDEN,)))
        output = Param(EMBEDDING if model.tied else "output_layer.weight", (64, HIDDEN), axis=0)
        found += [output] * (output not in found)
    for old, new in model.renamed:
        found = [each._replace(key=each.key.replace(old, new)) for each in found]
    return found


def _is_among(key, words):
    return any(word in key for word in words)


def values_of(model):
    """By a tensor's key, its weights and, unless it is frozen, each state."""
    found = {}
    for key, shape, stacked, *_ in _params(model, 0, 1, range(model.experts)):
        seed = zlib.crc32(key.encode())
        noise, mean, other = (random(*shape, seed=seed + n) for n in range(3))
        master = noise
        if _is_among(key, model.alike):
            if key.endswith("bias"):
                master = torch.zeros(shape)
            elif "norm" in key:
                master = 1 + noise / 100  # They differ, but not once they are rounded.
            else:  # As the experts are that were copied from one MLP.
                master = (
                    noise[(slice(None), *[slice(1)] * (len(stacked) - 1))].expand(shape).clone()
                )
        found[key] = {"weights": master.to(model.dtype, copy=True)}
        if not _is_among(key, model.frozen):
            found[key] |= {"param": master, "exp_avg": mean, "exp_avg_sq": other**2}
    return found


def groups():
    """The second is for the norms and the biases."""
    group = {"lr": RATE, "betas": (0.9, 0.95), "eps": 1e-8, "step": STEP}
    return [group | {"wd_mult": factor, "is_expert_parallel": False} for factor in (1.0, 0.0)]


def _shards(model, layout):
    """Each one's name, its tensor-parallel rank, and the parameters of each of its buffers."""
    tp, pp, ep, _, virtual, _ = layout
    for for_experts in (False, True)[: 1 + (ep > 1)]:
        ranks = itertools.product(range(pp), range(ep if for_experts else 1), range(tp))
        for number, (stage, block, rank) in enumerate(ranks):
            own = range(block * model.experts // ep, (block + 1) * model.experts // ep)
            buffers = [
                [p for p in params if (ep > 1 and ".experts." in p.key) == for_experts]
                for params in (
                    _params(model, n * pp + stage, pp * virtual, own) for n in range(virtual)
                )
            ]
            chain = f"chained_{int(for_experts)}." * (ep > 1)
            yield f"{chain}optimizer.distributed.dp_group_idx_{number}", rank, buffers


def _buckets(params, rank, layout):
    found, size = [[]], 0
    for param in reversed(params):
        if size >= layout.bucket_size:
            found, size = [*found, []], 0
        found[-1].append(param)
        size += sum(box.size for box in param.boxes(rank, layout.tp))
    return filter(None, found)


def build(model, layout, values=None, filler=float("nan")):
    """The checkpoint's entries, and its maps."""
    values = values or values_of(model)
    entries, maps, chunks = {}, [], defaultdict(dict)

    def part(key, box, state):
        return values[key][state][box.within(Box.all_of(box.shape))]

    for name, rank, buffers in _shards(model, layout):
        shard = ShardMap(name, {}, {}, frozenset(), [], [])
        trained = ([p for p in params if "param" in values[p.key]] for params in buffers)
        for buffer, params in enumerate(filter(None, trained)):
            for number, held in enumerate(_buckets(params, rank, layout)):
                at, parts = 0, [[(p.key, b) for b in p.boxes(rank, layout.tp)] for p in held]
                for param, own in zip(held, parts, strict=True):
                    at += -at % 64
                    for key, box in own:
                        group = int(len(param.shape) - len(param.stacked) == 1)
                        shard.runs.append(
                            Run((buffer, number), at, key, box, group, box in chunks[key])
                        )
                        shard.shapes[key], at = param.shape, at + box.size
                shard.buckets[buffer, number] = at
                stem = f"{name}.gbuf_idx_{buffer}.dtype_({model.dtype}, torch.float32)"
                for state in STATES:
                    lines = [
                        torch.cat([part(*each, state).flatten() for each in own]) for own in parts
                    ]
                    entries[f"{stem}.bucket_idx_{number}.{state}"] = bucket(
                        lines, layout.dp, filler
                    )
        for param in itertools.chain(*buffers):
            for box in param.boxes(rank, layout.tp):
                chunks[param.key][box] = Piece(box.offset, part(param.key, box, "weights").clone())
        if shard.runs:
            entries[f"{name}.optimizer/shard_0_1"] = {"param_groups": groups()}
            maps.append(shard)
    for key, pieces in chunks.items():
        entries[key] = Sharded(tuple(values[key]["weights"].shape), list(pieces.values()))
    return entries, sorted(maps)


def store(folder, entries, maps=None):
    """Without maps, it is as stock saves it."""
    shared = common() | {"optimizer": {"param_state_sharding_type": layout_map.FORMAT}}
    write(folder, entries, shared)
    if maps is not None:
        files = dict(sidecar.Sidecar(seal(folder)).files)
        for shard in maps:
            path = folder / layout_map.file_name(shard.shard)
            path.write_bytes(layout_map.encode(shard))
            files[path.name] = sidecar.describe(path)
        sidecar.write(folder, files)
    return folder


def store_by_name(folder, values, saved_groups=None):
    """As `fully_reshardable`."""
    entries = {
        key if state == "weights" else f"optimizer.state.{state}.{key}": tensor
        for key, states in values.items()
        for state, tensor in states.items()
    }
    shared = common()
    shared["optimizer"]["optimizer"]["param_groups"] = saved_groups or groups()
    return write(folder, entries, shared)


def unplace(shard, key):
    runs = [run for run in shard.runs if run.key != key]
    gone = [Unplaced(r.bucket, r.start, r.box.size, key) for r in shard.runs if r.key == key]
    return shard._replace(runs=runs, unplaced=gone)


def make_stale(values, key, where=...):
    """The weights miss an update of a few units in their last place."""
    own = values[key]
    update = own["exp_avg"] / (own["exp_avg_sq"].sqrt() + 1e-8)
    own["weights"][where] = (own["param"] + 5 * RATE * update.sign()).to(own["weights"].dtype)[
        where
    ]
