"""What passes between the selftest and its worker processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .judgement import Judgement
from .scenarios import Adam, Scenario


class Variant(NamedTuple):
    """The fixes that are switched off in the run that saves, and in the run that resumes."""

    saving: str
    resuming: str


STOCK = Variant("all", "all")


class Trial(NamedTuple):
    scenario: Scenario
    variants: dict[str, Variant]


@dataclass(frozen=True)
class Request:
    adam: Adam
    on_gpu: bool
    trials: list[Trial]
    folder: Path
    may_fork: bool
    timeout: float  # For each run of the job, in seconds.


@dataclass(frozen=True)
class Result:
    scenario: Scenario
    device: str
    adam: str
    judgements: dict[str, Judgement]
