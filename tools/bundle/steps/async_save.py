"""The loop again, with saves that a persistent worker writes while the training goes on."""

from pathlib import Path

from . import Result, loop

# Megatron's own queue: the default one is in nvidia-resiliency-ext, which few machines have.
_OPTIONS = "--async-save", "--use-persistent-ckpt-worker", "--async-strategy", "mcore"


def run(folder: Path, deadline: float) -> Result:
    return loop.run(folder, deadline, _OPTIONS)
