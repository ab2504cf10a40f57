"""A few of the selftest's scenarios, stock beside fixed."""

from pathlib import Path
from typing import Any

from . import Result
from .commands import json_of
from .ranks import find_place

# Each Adam has a worker, and they run side by side. A worker has time for two scenarios, even
# where CUDA does not survive a fork, and each of their ten jobs imports Megatron anew.
_ON_ONE_RANK = "offload", "buckets-fully", "native", "native-offload-half-fully", "torch-plain"
_ON_SEVERAL = (
    *("offload", "offload-half-fully-dp2"),
    *("native", "native-fully-tp2"),
    *("torch-plain", "torch-fsdp2"),
)


def run(folder: Path, deadline: float) -> Result:
    place = find_place()
    names = _ON_SEVERAL if place.ranks > 1 else _ON_ONE_RANK
    figures = json_of("selftest", *names, "--keep", folder)
    rows = figures["scenarios"]
    problems = [f"{row['name']}: {problem}" for row in rows if (problem := problem_of(row))]
    summary = f"{len(rows)} scenarios resume exactly on the {place.device.upper()}"
    return Result("passed", summary, figures, problems)


def problem_of(row: dict[str, Any]) -> str:
    """Stricter than the selftest's exit status, which lets an untested scenario pass."""
    fixed = row["fixed"]
    if fixed["outcome"] != "exact":
        return f"{fixed['outcome']} ({fixed['detail']})"
    return f"the guard warns ({' '.join(fixed['guard'])})" if fixed["alarm"] else ""
