"""`make fix NAME=...`: where a fix edits each release, and then the run that shows its fault."""

import argparse
import difflib
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from megatron_ckpt_fix.engine.fix import Fix, State
from megatron_ckpt_fix.engine.folder import Folder
from megatron_ckpt_fix.engine.plan import plan
from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.selftest.request import STOCK, Trial, Variant
from megatron_ckpt_fix.selftest.runner import count_gpus, run_trials
from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
from tests import expectations

from . import releases
from .sources import tree_at, wheels_of

_LM, _BRIDGE = "tests/loops/test_megatron_lm.py", "tests/loops/test_bridge.py"
_IN_BOTH_LOOPS = {  # The class that inherits each file's tests.
    "tests/loops/bad_checkpoints.py": "TestBadCheckpoints",
    "tests/loops/samplers.py": "TestSamplers",
}
_NOX = "-m", "nox", "--reuse-venv=yes", "--session"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="")
    parser.add_argument("--here", action="store_true", help="only run the scenario, in this Python")
    options = parser.parse_args()
    fix = _named(options.name)
    if options.here:
        return _run_scenario(fix)
    print(f"{fix.name}: {fix.title}\n")
    is_recognised = True
    for wheel, tree in _trees(fix):
        print(wheel, *places(fix, tree), sep="\n    ", flush=True)
        is_recognised &= plan(fix, tree).state is not State.UNRECOGNISED
    where, arguments = witness(fix)
    print(f"\nRunning {fix.shown_by} on {where}, which has the fault.", flush=True)
    status = subprocess.call([sys.executable, *arguments], cwd=releases.REPOSITORY)
    return status if is_recognised else 1


def places(fix: Fix, tree: Folder) -> list[str]:
    if not any(map(tree.has_package, fix.packages)):
        return [f"does not hold {' or '.join(sorted(fix.packages))}"]
    found = plan(fix, tree)
    if found.state is State.UNRECOGNISED:
        return [f"unrecognised: {found.reason}"]
    steps = sorted(found.steps, key=lambda step: (step.change.place.module, step.splice.start))
    return [
        f"{tree.path_of(change.place.module)}:{splice.start + 1} in {change.place.function}"
        for change, _, splice in steps
    ] or ["does not have the fault"]


def tests_named(name: str) -> list[str]:
    """What to give pytest, for the name of a test function or of a test file."""
    found = []
    for file in sorted((releases.REPOSITORY / "tests").rglob("*.py")):
        path = file.relative_to(releases.REPOSITORY).as_posix()
        if file.name == name:
            found.append(path)
        elif re.search(rf"^ *def {re.escape(name)}\(", file.read_text(), re.MULTILINE):
            if heir := _IN_BOTH_LOOPS.get(path):
                found += [f"{loop}::{heir}::{name}" for loop in (_BRIDGE, _LM)]
            else:
                found.append(f"{path}::{name}")
    return found


def witness(fix: Fix) -> tuple[str, list[str]]:
    """Something that has the fault, and the arguments for Python that show it there."""
    tests = tests_named(fix.shown_by) if fix.shown_by.startswith("test_") else [fix.shown_by]
    if fix.name in expectations.IN_TORCH:
        return f"torch {releases.OLD_TORCH.split('=')[1]}", [*_NOX, "old_torch", "--", *tests]
    for release in dict.fromkeys([releases.DEFAULT, *releases.PYTHON]):
        for test in tests:
            if not _can_show(fix, test, release):
                continue
            arguments = ["-m", "pytest", "-v", test]
            if test in SCENARIOS:
                arguments = ["-m", "tools.fix", "--here", fix.name]
            if release != releases.DEFAULT or test.startswith("tests/loops/"):
                arguments = [*_NOX, "on", "--", release, *arguments]
            if test.startswith(_BRIDGE):
                return f"megatron-bridge {releases.BRIDGE[release][0]}", arguments
            return f"megatron-core {release}", arguments
    sys.exit(f"No supported release can run {fix.shown_by!r} and has the fault of {fix.name}.")


def _can_show(fix: Fix, test: str, release: str) -> bool:
    if test.startswith(_BRIDGE):
        bridge = releases.BRIDGE.get(release)
        return bridge is not None and expectations.bridge_has_fault(fix.name, bridge[0])
    if test.startswith(_LM) and release not in releases.WITH_MEGATRON_LM:
        return False
    resiliency = releases.RESILIENCY.get(release)
    if resiliency and expectations.resiliency_has_fault(fix.name, resiliency):
        return True
    return expectations.has_fault(fix.name, release)


def _named(name: str) -> Fix:
    fixes = {fix.name: fix for fix in FIXES}
    if not name:
        sys.exit("Name a fix of docs/fixes.md, as in: make fix NAME=shared-step-tensor")
    if name not in fixes:
        close = difflib.get_close_matches(name, fixes, 1)
        hint = f"Did you mean {close[0]}?" if close else "docs/fixes.md lists them."
        sys.exit(f"There is no fix named {name!r}. {hint}")
    return fixes[name]


def _trees(fix: Fix) -> Iterator[tuple[str, Folder]]:
    if fix.name in expectations.IN_TORCH:
        torch = importlib.metadata.distribution("torch")
        yield f"torch {torch.version}", tree_at(Path(str(torch.locate_file(""))))
    for release in releases.PYTHON:
        yield from wheels_of(release, fix.packages).items()


def _run_scenario(fix: Fix) -> int:
    off = ",".join([fix.name, *expectations.MENDED_TOO_BY.get(fix.name, ())])
    variants = {"stock": STOCK, f"without {off}": Variant(off, off), "all fixes": Variant("", "")}
    fused = releases.unpack(sys.executable, releases.TRANSFORMER_ENGINE)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(fused)]))
    with tempfile.TemporaryDirectory() as folder:
        (result,) = run_trials(
            [Trial(SCENARIOS[fix.shown_by], variants)], Path(folder), count_gpus()
        )
    for label, judgement in result.judgements.items():
        print(f"    {label}: {judgement}" + (f" ({judgement.detail})" if judgement.detail else ""))
    _, without, fixed = (judgement.outcome for judgement in result.judgements.values())
    return 0 if without in ("crash", "drift") and fixed == "exact" else 1


if __name__ == "__main__":
    sys.exit(main())
