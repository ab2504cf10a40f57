"""What several test files need: fresh interpreters and copies of Megatron."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from megatron_ckpt_fix.engine.plan import plan
from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.patching import find_tree
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT

TESTS = Path(__file__).parent
REPOSITORY = TESTS.parent

# Read off each release's source, not computed by the code under test.
FIXED_UPSTREAM_SINCE = {
    "scalar-step-treated-as-shard": "0.21.0",
    "offload-step-reset": "0.21.0",
    "offload-device-step-frozen": "0.21.0",
    "offload-sub-optimizers-not-refreshed": "0.21.0",
    "offload-weights-only-undone": "0.21.0",
    "offload-keyerror-without-precision-aware": "0.21.0",
    "padding-overruns-bucket": "0.20.1",
    "mixed-dtype-index-mismatch": "0.20.1",
    "fp32-shard-requires-grad": "0.20.1",
    "padding-flag-given-to-te": "0.17.1",
}
FAULTY_SINCE = {
    "fully-reshardable-shifted-state": "0.15.3",
    "padding-only-shard": "0.15.3",
    "padding-overruns-bucket": "0.15.3",
    "uninitialised-padding": "0.15.3",
    "default-format-unsupported": "0.16.1",
    "dtype-key-rename": "0.20.1",
    "layerwise-rejects-own-state": "0.16.1",
    "leftover-common-pt-wins": "0.19.2",
    "plan-cache-read-unchecked": "0.20.1",
}
# Faults of the training loops, whose witnesses are in tests/loops: from, and until, which wheel.
IN_LOOPS = {
    "bridge-rounds-offload-masters": ("999", "999"),  # No wheel of megatron-core holds Bridge.
    "rng-not-saved-per-dp-rank": ("0.17.1", "999"),
    "data-loader-advances-host-rng": ("0.17.1", "0.20.1"),
    "legacy-ckpt-step-ignored": ("0.17.1", "0.21.0"),
    "override-erases-group-rates": ("0.20.1", "999"),
    "resiliency-worker-hangs": ("999", "999"),  # Its witness is in test_faults.py.
    "fsdp2-stale-state-dict": ("999", "999"),  # torch's: see tests/pytorch.
    "train-state-read-unchecked": ("0.20.1", "999"),
    "tracker-written-in-place": ("0.17.1", "999"),
    "tracker-misread": ("0.17.1", "999"),
    "failed-load-exits-zero": ("0.17.1", "999"),
    "wrong-load-path-starts-fresh": ("0.17.1", "999"),
}
CORE_FIXES = [fix for fix in FIXES if fix.name not in IN_LOOPS]


class Caught(NamedTuple):
    """A row of the docs' table. A cell that is not in backquotes promises nothing."""

    guard: str
    parity: str

    def check(self, warnings, cause=None):
        warning = "".join(line for line in warnings if "is not exact" in line)
        assert self.guard in warning and bool(self.guard) == bool(warning), warnings
        assert cause in (None, self.parity)


CAUGHT = {
    fix: Caught(*("".join(re.findall("^ ?`(.*?)`", cell)) for cell in cells))
    for fix, *cells in re.findall(
        r"^\| `([a-z0-9-]+)` \| (.*) \|(.*)\|$",
        (REPOSITORY / "docs" / "guard.md").read_text().partition("## What catches what")[2],
        re.MULTILINE,
    )
}


def at_least(release, other):
    return [*map(int, release.split("."))] >= [*map(int, other.split("."))]


def is_shipped(fix, release):
    """Whether that wheel of megatron-core has the code that the fix is about."""
    return fix not in IN_LOOPS or (IN_LOOPS[fix][0] != "999" and at_least(release, "0.17.1"))


def has_fault(fix, release):
    if fix in IN_LOOPS:
        return at_least(release, IN_LOOPS[fix][0]) and not at_least(release, IN_LOOPS[fix][1])
    since, until = FAULTY_SINCE.get(fix, "0"), FIXED_UPSTREAM_SINCE.get(fix, "999")
    return at_least(release, since) and not at_least(release, until)


def expected_outcome(scenario, release):
    forbidden = scenario.startswith("offload-plain") and at_least(release, "0.21.0")
    return "untested" if forbidden else "exact"


def python(*arguments, path=(), cwd=None, timeout=600, **variables):
    """Run a new interpreter, with the folders in `path` ahead of the installed Megatron."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("MEGATRON_CKPT_FIX_")}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, path), env.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=env | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def command(*arguments, **options):
    return python("-m", "megatron_ckpt_fix", *arguments, **options)


def probe(script, *arguments, **options):
    """Run a script of tests/probes, and return the JSON on its last line."""
    done = python(TESTS / "probes" / script, *arguments, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def copy_megatron(root, to, bytecode=True):
    ignore = None if bytecode else shutil.ignore_patterns("__pycache__")
    shutil.copytree(root / "megatron", to / "megatron", ignore=ignore)
    return to


def file_of(root, module):
    return root.joinpath(*module.split(".")).with_suffix(".py")


def steps_of(fix, root):
    return plan(fix, find_tree(root)).steps


def snapshot(root):
    """Every file's bytes and mode, and every folder, apart from git's own."""
    paths = (path for path in root.rglob("*") if ".git" not in path.parts)
    return {
        str(path.relative_to(root)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in paths
    }


def git(root, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@test.invalid"]
    done = subprocess.run(
        ["git", "-C", root, *identity, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_repository(root):
    git(root, "init")
    git(root, "add", "--all")
    git(root, "commit", "-m", "Start")
    return root


def in_job(module, *functions, adam="fused", ranks=1, path=()):
    """Run each function on stock and with the fixes, in new processes that have Megatron ready.

    Gives `{name: (stock, fixed)}`, each being rank 0's result, or the first error as one line.
    """
    calls = {
        f"{function.__name__} {disable}": (function.__name__, ranks, disable)
        for function in functions
        for disable in ("all", "")
    }
    path = [Path(sys.modules[module].__file__).parent, TESTS, *path]
    found = probe("in_job.py", adam, module, json.dumps(calls), path=path, **ENVIRONMENT)
    first = {label: each[0] if isinstance(each, list) else each for label, each in found.items()}
    return {f.__name__: (first[f"{f.__name__} all"], first[f"{f.__name__} "]) for f in functions}
