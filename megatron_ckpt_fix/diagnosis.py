"""Imports the installed Megatron as a job would, and reports how the fixes fare."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import logging
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from . import _activation
from .engine import installed
from .engine.fix import Fix, Outcome, State
from .engine.plan import Plan, plan_all
from .fixes import FIXES
from .fixes._too_old import TOO_OLD

_DISTRIBUTIONS = (
    "megatron-ckpt-fix",
    "torch",
    "megatron-core",
    "megatron-bridge",
    "transformer-engine",
    "apex",
    "nvidia-resiliency-ext",
)


class Diagnosis(NamedTuple):
    versions: dict[str, str | None]
    outcomes: dict[str, Outcome]
    problems: list[str]
    warnings: list[str]  # Faults that are not fixed here, which only some jobs meet.


def missing_requirements(needs_megatron: bool = True) -> list[str]:
    """One line for each package that a Megatron job needs and Python cannot find."""
    missing = []
    if not importlib.util.find_spec("torch"):
        missing.append("torch is not installed: pip install torch")
    if needs_megatron and not all(map(importlib.util.find_spec, ("megatron", "megatron.core"))):
        missing.append(
            "megatron-core is not installed: pip install megatron-core, or put a Megatron-LM "
            "checkout on PYTHONPATH"
        )
    return missing


def diagnose() -> Diagnosis:
    problems = missing_requirements()
    with _quiet():
        if not problems:
            _activation.revert()  # So that strict mode cannot cut the import short.
            problems += _import_megatron()
        outcomes = _activation.apply_and_report()
    tree = installed.InstalledTree()
    plans = plan_all(FIXES, tree, TOO_OLD)
    for fix in FIXES:
        in_loops_only = not any(module.startswith("megatron.core.") for module in fix.modules)
        if in_loops_only and outcomes[fix.name].state is State.PENDING:
            outcomes[fix.name] = _from_source(fix, plans[fix.name], tree)
    problems += dict.fromkeys(
        o.reason if o.reason == TOO_OLD.reason else f"{name} is {o.state.value}: {o.reason}"
        for name, o in outcomes.items()
        if o.reason and o.state is not State.DISABLED
    )
    versions = {"python": platform.python_version()} | {n: _version(n) for n in _DISTRIBUTIONS}
    if core := sys.modules.get("megatron.core"):  # A checkout has no metadata, or another's.
        versions["megatron-core"] = getattr(core, "__version__", versions["megatron-core"])
    return Diagnosis(
        versions,
        outcomes,
        problems,
        _unfixed_faults(versions, tree) + _unmasked_faults(outcomes, plans),
    )


def _unfixed_faults(versions: dict[str, str | None], tree: installed.InstalledTree) -> list[str]:
    strategy = tree.source("megatron.core.dist_checkpointing.strategies.torch")
    resiliency = [int(part) for part in re.findall(r"\d+", versions["nvidia-resiliency-ext"] or "")]
    if not (strategy and "use_cached_data_structure" in strategy.text and [] < resiliency < [0, 7]):
        return []
    return [
        "async-save-stale-handles: on a GPU, asynchronous saves with a persistent worker and "
        "ckpt_assume_constant_structure may keep writing the first save's values for tensors that "
        "are reallocated, such as low-precision moments. Upgrade nvidia-resiliency-ext to 0.7.0, "
        "or turn that option off."
    ]


def _unmasked_faults(outcomes: dict[str, Outcome], plans: dict[str, Plan]) -> list[str]:
    active = (f for f in FIXES if outcomes[f.name].state in (State.APPLIED, State.IN_SOURCE))
    return [
        f"{other} is disabled, and without it {fix.name} turns a crash into silent drift."
        for fix in active
        for other in fix.unmasks
        if outcomes[other].state is State.DISABLED and plans[other].steps
    ]


def _from_source(fix: Fix, found: Plan, tree: installed.InstalledTree) -> Outcome:
    """The state that a job will see. The training loops do not import without a GPU's packages."""
    if not any(map(tree.has_package, fix.packages)):
        return Outcome(State.NOT_INSTALLED)
    return Outcome(State.APPLIED if found.state is State.PENDING else found.state, found.reason)


def _import_megatron() -> list[str]:
    modules = {m for fix in FIXES for m in fix.modules if m.startswith("megatron.core.")}
    try:
        importlib.import_module("megatron.core")
        for module in sorted(modules):
            if installed.read(module) is not None:
                importlib.import_module(module)
    except Exception as error:
        return [f"megatron-core does not import: {type(error).__name__}: {error}"]
    return []


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Megatron's import warns at length about optional packages, and may print."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
