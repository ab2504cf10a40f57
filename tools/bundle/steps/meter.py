"""The time and the GPU memory that some work takes in this rank."""

import os
import threading
import time
from collections.abc import Callable

import torch

_SECONDS_BETWEEN_SAMPLES = 0.005


def measure_time(work: Callable[[], object]) -> dict[str, float]:
    """CPU time includes that of the children that have ended."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    work()
    torch.cuda.synchronize()
    return {"seconds": time.perf_counter() - wall, "cpu_seconds": sum(os.times()[:4]) - cpu}


def measure_on_gpu(work: Callable[[], object]) -> dict[str, float]:
    """The driver counts NCCL's buffers too, but keeps no peak, so a thread asks it repeatedly."""
    device, is_done = torch.cuda.current_device(), threading.Event()

    def used() -> int:
        free, total = torch.cuda.mem_get_info(device)
        return total - free

    def sample() -> None:
        while not is_done.wait(_SECONDS_BETWEEN_SAMPLES):
            samples.append(used())

    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Else the cache would hide from the driver what the work takes.
    torch.cuda.reset_peak_memory_stats()
    before, samples = torch.cuda.memory_allocated(), [used()]
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        times = measure_time(work)
    finally:
        is_done.set()
        sampler.join()
    after = used()
    sizes = {
        "torch_before_mb": before,
        "torch_peak_mb": torch.cuda.max_memory_allocated(),
        "driver_before_mb": samples[0],
        "driver_peak_mb": max(*samples, after),
        "outside_torch_mb": after - torch.cuda.memory_reserved(),
    }
    return times | {name: size / 1e6 for name, size in sizes.items()}
