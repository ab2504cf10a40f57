"""Checks megatron-ckpt-fix on this machine's GPUs, or else on its CPU, and writes one report."""

import argparse
import json
import math
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .layout import MANIFEST, PACKAGES, ROOT
from .supervision import failed, supervise

VERSION = 1
# In seconds. Together they exceed the whole run's, since few steps come near their own.
_LIMITS = {
    "unpack": 90,
    "machine": 90,
    "selftest": 180,
    "loop": 100,
    "async-save": 100,
    "cost": 170,
}
_WHOLE_LIMIT = 460
_FIRST = "unpack", "machine"  # These run whatever is chosen.
_GOOD = "passed", "measured"

RunStep = Callable[[str, float], dict[str, Any]]


def run_steps(
    limits: Mapping[str, float], whole_limit: float, run: RunStep, file: Path, about: dict[str, Any]
) -> int:
    """Returns the exit status. The report is whole at all times, in case we are killed."""
    start = time.monotonic()
    steps = {name: _skipped("the run ended before this step did") for name in limits}

    def write_report() -> bool:
        is_good = all(step["outcome"] in _GOOD for step in steps.values())
        report = {
            "version": VERSION,
            "ok": is_good,
            "seconds": round(time.monotonic() - start, 1),
            "bundle": about,
            "machine": steps.get("machine", {}).get("figures", {}),
            "steps": steps,
        }
        partial = file.with_name(f"{file.name}.partial")
        partial.write_text(json.dumps(report, indent=1) + "\n")
        partial.replace(file)
        return is_good

    write_report()
    obstacle = ""
    for name, limit in limits.items():
        left = whole_limit - (time.monotonic() - start)
        if not obstacle and left < 1:
            obstacle = f"the whole run's {whole_limit:.0f} s were used up"
        try:
            step = _skipped(obstacle) if obstacle else run(name, min(limit, left))
        except OSError as error:  # Such as a full disk.
            step = failed(f"it could not be run: {error}")
        if step.pop("interrupted", False):
            obstacle = step["reason"]
        elif name == "unpack" and step["outcome"] == "failed":
            obstacle = "the wheels were not unpacked"
        steps[name] = step
        write_report()
        print(f"{name}: {step['outcome']}. {step['reason']}", flush=True)
    return 0 if write_report() else 1


def _skipped(reason: str) -> dict[str, Any]:
    return {"outcome": "skipped", "reason": reason, "figures": {}}


def _environment(scratch: Path) -> dict[str, str]:
    """Whatever is written goes to the scratch folder, and NCCL stays off the network."""
    unwanted = "MEGATRON_CKPT_FIX_", "PYTHONDONTWRITEBYTECODE"
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    given = map(os.path.abspath, filter(None, kept.get("PYTHONPATH", "").split(os.pathsep)))
    return kept | {
        "PYTHONPATH": os.pathsep.join([str(scratch / PACKAGES), str(ROOT), *given]),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),
        "CUDA_CACHE_PATH": str(scratch / "cuda"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "MEGATRON_CKPT_FIX_DISABLE": "all",  # Each rank applies its own variant.
        "NCCL_NET": "Socket",  # The selftest's environment puts sockets on loopback.
        "NCCL_IB_DISABLE": "1",
        "NCCL_ALGO": "Ring",  # What Megatron's deterministic mode asks for.
        "NCCL_DEBUG": "WARN",
    }


def _options() -> argparse.Namespace:
    choices = [name for name in _LIMITS if name not in _FIRST]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(choices)}")
    parser.add_argument("--report", type=Path, default="gpu-report.json", metavar="FILE")
    parser.add_argument(
        "--patience", type=float, default=1, metavar="FACTOR", help="multiplies the time limits"
    )
    options = parser.parse_args()
    if unknown := set(options.steps) - set(_LIMITS):
        parser.error(f"unknown step {min(unknown)!r}: choose from {', '.join(choices)}")
    if not 0 < options.patience < math.inf:
        parser.error("--patience needs a number above 0")
    folder = options.report.parent
    if options.report.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        parser.error(f"cannot write a report to {options.report}")
    options.steps = [*_FIRST, *(options.steps or choices)]
    return options


def main() -> int:
    options = _options()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(number, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A step that hangs is aborted.
    limits = {name: options.patience * _LIMITS[name] for name in _LIMITS if name in options.steps}
    about = json.loads((ROOT / MANIFEST).read_text())
    with tempfile.TemporaryDirectory(prefix="bundle-") as scratch:

        def run(name: str, limit: float) -> dict[str, Any]:
            command = sys.executable, "-m", f"{__package__}.steps", name, str(limit)
            return supervise(command, Path(scratch, name), _environment(Path(scratch)), limit)

        status = run_steps(limits, options.patience * _WHOLE_LIMIT, run, options.report, about)
    print(f"The report is in {options.report}.")
    return status
