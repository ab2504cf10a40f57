"""Where the steps' ranks run: one on each GPU, or else on the selftest's stand-in for one."""

import gc
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import megatron_ckpt_fix
from megatron_ckpt_fix.runtime import settings
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT, count_gpus
from megatron_ckpt_fix.selftest.scenarios import Adam

ADAM: Adam = "fused"  # Stock cannot resume with torch's, so there would be nothing to set beside.
STOCK, FIXED = "all", ""  # What is disabled.
_MOST_GPUS, _RANKS_ON_THE_CPU = 4, 2


class Place(NamedTuple):
    on_gpu: bool
    ranks: int

    @property
    def device(self) -> str:
        return "gpu" if self.on_gpu else "cpu"

    @property
    def backend(self) -> str:
        return "nccl" if self.on_gpu else "gloo"

    def __str__(self) -> str:
        where = "a GPU each" if self.on_gpu else "the CPU stand-in, since there is no GPU"
        return f"{self.ranks} {self.backend} rank{'s' * (self.ranks > 1)} on {where}"


def find_place() -> Place:
    """Call it before anything imports torch, which reads some of these variables once."""
    os.environ.update(ENVIRONMENT)
    gpus = count_gpus()
    return Place(gpus > 0, min(gpus, _MOST_GPUS) or _RANKS_ON_THE_CPU)


def make_launcher(place: Place, folder: Path, imports: Callable[[], object] = lambda: None) -> Any:
    """Imports what the ranks need once, here, where they can be forked afterwards."""
    from megatron_ckpt_fix.selftest import launch, machine

    machine.prepare(ADAM, place.on_gpu)
    imports()
    megatron_ckpt_fix.status()  # Reads Megatron's source.
    gc.freeze()  # Megatron calls gc.collect(), which would copy every page into each rank.
    fork = not place.on_gpu or launch.gpu_survives_fork()
    # The step's own limit is to end a hang first, since that logs where each rank stands.
    return launch.Launcher(ADAM, place.on_gpu, folder, fork, timeout=600)


def record_events(file: Path) -> None:
    os.environ[settings.REPORT] = str(file)


def read_events(file: Path, kind: str) -> list[dict[str, Any]]:
    lines = file.read_text().splitlines() if file.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]
