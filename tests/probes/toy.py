"""A small state for Megatron's own `save` and `load`. Each version of it differs in every part."""

import contextlib
import os

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.selftest.saving import asynchronous_saving

OLD, NEW = 1, 2
_PARTS = 2  # Dealt out to the ranks, however many there are.
_TENSORS = [(40_000, torch.float32), (30_000, torch.bfloat16), (20_000, torch.float32), (8, None)]


def state(version, sharded=True):
    found = {"iteration": version, "scheduler": {"rate": torch.tensor(version / 8)}}
    for part in range(dist.get_rank(), _PARTS, dist.get_world_size()):
        for number, (size, dtype) in enumerate(_TENSORS):
            generator = torch.Generator().manual_seed(100 * version + 10 * number + part)
            data = torch.rand(2, size, generator=generator).to(dtype)
            shard = ShardedTensor.from_rank_offsets(f"w{number}", data, (0, part, _PARTS))
            found[f"w{number}-{part}"] = shard if sharded else data
        value = {"seed": version + part, "stream": torch.full((900,), version, dtype=torch.uint8)}
        shard = ShardedObject("random", value, (_PARTS,), (part,))
        found[f"random-{part}"] = shard if sharded else value
    return found


def save(folder, version, mode="sync", extra=None, **options):
    """`mode` is sync, async or persistent."""
    os.makedirs(folder, exist_ok=True)
    content = state(version) | (extra or {})
    if mode == "sync":
        dist_checkpointing.save(content, str(folder), **options)
        return
    queue = asynchronous_saving()[0](persistent=mode == "persistent")
    with contextlib.closing(queue):
        queue.schedule_async_request(begin(folder, content, **options))
        queue.maybe_finalize_async_calls(blocking=True)


def begin(folder, content, **options):
    options |= asynchronous_saving()[1]
    return dist_checkpointing.save(content, str(folder), async_sharded_save=True, **options)


def load(folder, extra=None, **options):
    template = {k: v for k, v in state(0).items() if k not in ("iteration", "scheduler")}
    return dist_checkpointing.load(template | (extra or {}), str(folder), **options)


def outcome(folder, **options):
    """`old`, `new`, `wrong`, or the error."""
    loaded = []
    if error := error_of(lambda: loaded.append(load(folder, **options))):
        return error
    for name, version in (("old", OLD), ("new", NEW)):
        if _equal(state(version, sharded=False), loaded[0]):
            return name
    return "wrong"


def error_of(work):
    try:
        work()
    except BaseException as error:  # torch's CheckpointException is not an Exception.
        kind = "refused" if isinstance(error, CheckpointFixError) else type(error).__name__
        return f"{kind}: {error}"
    return None


def _equal(expected, found):
    if isinstance(expected, dict):
        same_keys = isinstance(found, dict) and expected.keys() == found.keys()
        return same_keys and all(_equal(value, found[key]) for key, value in expected.items())
    if isinstance(expected, torch.Tensor):
        bits = [each.reshape(-1).view(torch.uint8) for each in (expected, found)]
        return expected.dtype == found.dtype and torch.equal(*bits)
    return expected == found
