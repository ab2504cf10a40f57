"""What a job was configured with, taken on rank 0 before a load or training changes it."""

import contextlib
from typing import Any

from ...collectives import rank
from ..loop_progress import refer_to, shared
from . import options as reading
from .overruled import Configured


class Baseline:
    def __init__(self, options: Any) -> None:
        self.options = refer_to(options)
        self.settings: dict[str, Any] = {}
        self.configured: Configured | None = None
        self.has_rival = False  # Another job of this process has been loaded, and still lives.


def baseline_of(options: Any) -> Baseline:
    last: Baseline | None = shared.get("baseline")
    return last if last and last.options() is options else Baseline(options)


def take_before_load(options: Any, optimizer: Any, scheduler: Any) -> None:
    last, baseline = shared.get("baseline"), baseline_of(options)
    baseline.has_rival |= bool(last and last is not baseline and last.options() is not None)
    take_before_training(options, baseline)
    baseline.configured = None
    with contextlib.suppress(Exception):
        baseline.configured = Configured(optimizer, scheduler) if rank() == 0 else None


def take_before_training(options: Any, baseline: Baseline | None = None) -> None:
    baseline = shared["baseline"] = baseline or baseline_of(options)
    # It must not cost the job its load. The next reading fails likewise, and that is reported.
    with contextlib.suppress(Exception):
        baseline.settings = reading.read(options, megatrons_only=False) if rank() == 0 else {}
