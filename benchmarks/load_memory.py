"""Peak memory of a resume beside a training step's, stock and fixed, over the live state's.

The live state is weights, gradients, master weights and moments. Everything is resident memory of
one CPU process. Run it with Transformer Engine's wheel on the path: `make benchmark` does.
"""

import dataclasses
import functools
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import forget_peak, peak_megabytes, resident_megabytes

from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import FULLY, GATHERED, LEGACY, Adam, Scenario, Shape

_SHAPE = Shape(layers=12, hidden=384)
_FORMATS = ("dp_reshardable", FULLY, GATHERED, LEGACY)
_OPTIMIZERS = (
    Scenario("torch's AdamW", "native"),
    Scenario("FusedAdam", "fused"),
    Scenario("FusedAdam, precision-aware", "fused", precision_aware=True),
    Scenario("CPU offload", "fused", precision_aware=True, offload=1.0),
)


def _measure(scenario: Scenario, folder: Path, resume: bool) -> tuple[float, float]:
    """The peak, and what stays, above a process that has done the same with a tiny model."""
    from megatron.core import parallel_state

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    for shape, checkpoint in ((Shape(), folder / "tiny"), (_SHAPE, folder / "large")):
        parallel_state.destroy_model_parallel()
        gc.collect()
        base = resident_megabytes()
        job = Job(dataclasses.replace(scenario, shape=shape), seed=1)
        forget_peak()
        if resume:
            saving.load(job, checkpoint)
        else:
            job.train_step(1)
            job.train_step(2)
            job.optimizer.zero_grad()
        peak, kept = peak_megabytes() - base, resident_megabytes() - base
        if not resume:
            saving.save(job, checkpoint)
    return peak, kept


def _report(adam: Adam) -> None:
    from megatron_ckpt_fix.selftest import machine
    from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed

    machine.prepare(adam, False)
    for optimizer in (each for each in _OPTIMIZERS if each.adam == adam):
        for name in _FORMATS:
            with tempfile.TemporaryDirectory() as folder:
                launcher = Launcher(adam, False, Path(folder), fork=True)
                scenario = dataclasses.replace(optimizer, format=name)
                measure = functools.partial(_measure, scenario, Path(folder))
                ((step, live),) = launcher.run(functools.partial(measure, False), 1, "", "train")
                cells = [f"{step / live:.2f}"]
                for disable in ("all", ""):
                    try:
                        ((peak, _),) = launcher.run(
                            functools.partial(measure, True), 1, disable, "load"
                        )
                        cells.append(f"{peak / live:.2f}")
                    except RankFailed:
                        cells.append("crash")
            print(
                f"| {optimizer.name} | `{name}` | {live:.0f} MB | {' | '.join(cells)} |",
                flush=True,
            )


def main() -> None:
    print("| Optimizer | Format | Live state | Step | Load, stock | Load, fixed |", flush=True)
    # Freed tensors then go back to the system at once, so that resident memory follows them.
    env = os.environ | ENVIRONMENT | {"MALLOC_MMAP_THRESHOLD_": "16384", "PYTHONWARNINGS": "ignore"}
    for adam in ("native", "fused"):
        subprocess.run([sys.executable, __file__, adam], env=env, check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _report("native" if sys.argv[1] == "native" else "fused")
    else:
        main()
