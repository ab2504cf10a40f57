"""What `async-save-shares-host-tensors` costs a rank that saves 512 MiB of host tensors."""

import contextlib
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher

FIX = "async-save-shares-host-tensors"
TENSORS, ELEMENTS = 8, 2**24


def measure(folder: Path) -> str:
    from megatron.core import dist_checkpointing

    from megatron_ckpt_fix.selftest.saving import asynchronous_saving

    queue_class, choice = asynchronous_saving()
    process = psutil.Process()

    def save(queue: Any, tensors: list[torch.Tensor]) -> str:
        shard = dist_checkpointing.ShardedTensor.from_rank_offsets
        state = {str(n): shard(str(n), tensor) for n, tensor in enumerate(tensors)}
        before, start = process.memory_info().rss, time.perf_counter()

        def growth() -> int:
            return int(process.memory_info().rss - before) >> 20

        queue.schedule_async_request(
            dist_checkpointing.save(state, str(folder), async_sharded_save=True, **choice)
        )
        seconds, during = time.perf_counter() - start, growth()
        queue.maybe_finalize_async_calls(blocking=True)
        return f"blocks {seconds:.2f} s, {during:+} MiB while writing, {growth():+} MiB afterwards"

    with contextlib.closing(queue_class(persistent=True)) as queue:
        save(queue, [torch.ones(1)])  # The worker starts before there is anything to inherit.
        tensors = [torch.ones(ELEMENTS) for _ in range(TENSORS)]
        return "\n".join(f"  save {number}: {save(queue, tensors)}" for number in (1, 2, 3))


if __name__ == "__main__":
    machine.prepare("native", False)
    for label, disable in (("without the fix", FIX), ("with it", "")):
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = Path(scratch, "checkpoint")
            checkpoint.mkdir()
            launcher = Launcher("native", False, Path(scratch), fork=True)
            (report,) = launcher.run(functools.partial(measure, checkpoint), 1, disable, "memory")
            print(f"{label}\n{report}")
