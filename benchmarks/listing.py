"""`list` on a run of 200 iterations with small indexes, as a whole command with a warm cache."""

import argparse
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import yaml

from megatron_ckpt_fix.runtime.disk import ancestry, sidecar
from megatron_ckpt_fix.runtime.paths import INDEX, RUN_CONFIG, TRACKER, TRAIN_STATE

sys.path.insert(0, str(Path(__file__).parents[1]))

from tools import synthetic

_ITERATIONS, _ROUNDS = 200, 5
_WEIGHTS = 16  # Each with three tensors of the optimizer, and all in two chunks.
_SETTINGS = 600  # About as many as a real job's arguments or run_config.yaml hold.


def _save(folder: Path, loop: str) -> None:
    states = ("", *(f"optimizer.state.{name}." for name in ("param", "exp_avg", "exp_avg_sq")))
    tensor = synthetic.cut(torch.ones(8, 8), [4])
    entries = {f"{state}layers.{n}.weight": tensor for state in states for n in range(_WEIGHTS)}
    settings = {f"setting_{n}": n for n in range(_SETTINGS)}
    is_bridge = loop == "Megatron-Bridge"
    synthetic.write(folder, entries, {} if is_bridge else {"args": argparse.Namespace(**settings)})
    names = [INDEX, "common.pt", *(file.name for file in folder.glob("*.distcp"))]
    sidecar.write(folder, {name: sidecar.describe(folder / name) for name in names})
    if is_bridge:
        torch.save({"step": torch.tensor(1)}, folder / TRAIN_STATE)
        (folder / RUN_CONFIG).write_text(yaml.safe_dump({"model": settings}))


def _prepare(run: Path, loop: str) -> None:
    _save(first := run / "iter_0000001", loop)
    for n in range(1, _ITERATIONS + 1):
        if (folder := run / f"iter_{n:07}") != first:
            shutil.copytree(first, folder)
        record = ancestry.Record({"a": n}, "a", time.time(), folder.name, has_optimizer=True)
        if n > 1:
            record = record._replace(parent=f"../iter_{n - 1:07}", parent_id=f"a-{n - 1}")
        ancestry.write(folder, record)
    (run / TRACKER).write_text(str(_ITERATIONS))


def _time(run: Path) -> tuple[float, float]:
    """On the clock, and on the CPU in all processes."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    shown = subprocess.check_output([sys.executable, "-m", "megatron_ckpt_fix", "list", run])
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert shown.count(b" whole ") == _ITERATIONS
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    for loop in ("Megatron-LM", "Megatron-Bridge"):
        with tempfile.TemporaryDirectory() as scratch:
            _prepare(run := Path(scratch), loop)
            size = (run / "iter_0000001" / INDEX).stat().st_size
            wall, cpu = zip(*(_time(run) for _ in range(_ROUNDS)), strict=True)
        print(
            f"list, {_ITERATIONS} iterations as {loop} saves them, indexes of {size / 1e3:.0f} kB: "
            f"{statistics.median(wall):.2f} s (target: under 2), "
            f"{statistics.median(cpu):.2f} s of CPU time"
        )


if __name__ == "__main__":
    main()
