"""What `run --trace` adds to each step of a GPT on one rank: CPU time, and bytes on disk."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from megatron_ckpt_fix.parity.hooks import Tracing
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

_STEPS = 6


def _best_step(hidden: int, trace: Path | None) -> tuple[float, int]:
    from megatron_ckpt_fix.selftest.job import Job

    if trace:
        Tracing(trace)
    job, times = Job(Scenario("", "fused", shape=Shape(layers=12, hidden=hidden)), 1), []
    for step in range(_STEPS):
        start = time.process_time()
        job.train_step(step)
        times.append(time.process_time() - start)
    return min(times), sum(param.numel() for param in job.gpt.parameters())


def _report() -> None:
    from megatron_ckpt_fix.selftest import machine
    from megatron_ckpt_fix.selftest.launch import Launcher

    machine.prepare("fused", False)
    print("| Parameters | A step | Traced | Added | On disk, for each step and rank |")
    for hidden in (160, 512):
        with tempfile.TemporaryDirectory() as scratch:
            launcher, trace = Launcher("fused", False, Path(scratch), True), Path(scratch, "trace")
            (plain, count), (traced, _) = (
                launcher.run(functools.partial(_best_step, hidden, each), 1, "", "run")[0]
                for each in (None, trace)
            )
            line = next(trace.iterdir()).read_bytes().splitlines()[-1]
        cells = f"{plain:.2f} s", f"{traced / plain:.2f}x", f"{traced - plain:.2f} s"
        print(f"| {count / 1e6:.0f} million | {' | '.join(cells)} | {len(line) / 1000:.0f} kB |")


if __name__ == "__main__":
    if sys.argv[1:]:
        _report()
    else:
        env = os.environ | ENVIRONMENT | {"PYTHONWARNINGS": "ignore"}
        subprocess.run([sys.executable, __file__, "report"], env=env, check=True)
