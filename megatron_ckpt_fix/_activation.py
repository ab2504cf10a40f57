"""Connects the fixes, the user's settings and the live engine for this process."""

import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING

from .engine.fix import Before, Edit, Fix, Outcome, Place, State
from .engine.import_hook import PostImportHook
from .fixes import FIXES
from .runtime import settings

if TYPE_CHECKING:
    from .engine.live import Live

# Frameworks replace Megatron's functions after importing them, so after we have looked.
# Every distributed save and load passes through this function, and looks again.
_WATCH = Fix(
    name="watch",
    symptom="",
    cause="",
    upstream="",
    edits=(
        Edit.of(
            Before(
                Place("megatron.core.dist_checkpointing.utils", "extract_nonpersistent"),
                anchor="return ...",
                code="recheck_checkpoint_fixes()",
                uses=("watch.recheck_checkpoint_fixes",),
            )
        ),
    ),
)

_OF_TORCH = [module for fix in FIXES for module in fix.modules if module.startswith("torch.")]
_enabled: set[str] = set()
_warned: set[tuple[str, State]] = set()


def apply() -> None:
    """Turn on every fix that `MEGATRON_CKPT_FIX_DISABLE` does not name. Harmless to repeat."""
    _enable(_wanted())
    if os.environ.get(settings.TRACE, "").strip():
        _start_tracing()


def revert() -> None:
    """Give Megatron its own code back, until `apply()` is called."""
    _enable(set())


def status() -> dict[str, str]:
    """Each fix's name and state. Warns of problems, but does not raise even in strict mode."""
    return {name: outcome.state.value for name, outcome in _refresh(may_raise=False).items()}


def is_enabled(name: str) -> bool:
    return name in _enabled


def apply_and_report() -> dict[str, Outcome]:
    """As `apply`, but problems are returned even in strict mode."""
    _enable(_wanted(), may_raise=False)
    return _refresh(may_raise=False)


def started_as_command() -> bool:
    """The command line applies the fixes itself, to turn a bad setting into one clear line."""
    arguments: list[str] = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":
        return sys.orig_argv[-len(arguments)].removeprefix("-m") == __package__
    return os.path.basename(arguments[0]) == "megatron-ckpt-fix"


def _wanted() -> set[str]:
    names = [fix.name for fix in FIXES]
    settings.strict()  # A mistyped value fails now, not at the first warning.
    settings.allowed()
    return set(names) - settings.disabled(names)


def _enable(names: set[str], may_raise: bool = True) -> None:
    _enabled.clear()
    _hook.remove()
    if names:
        _enabled.update(names, [_WATCH.name])
        _hook.install()
    if any(module in sys.modules for module in ("megatron", *_OF_TORCH)):
        _refresh(may_raise=may_raise)


def _refresh(just_imported: str | None = None, may_raise: bool = True) -> dict[str, Outcome]:
    found = _live().sync(_enabled, just_imported)
    del found[_WATCH.name]
    for name, (state, reason) in found.items():
        if state not in (State.UNRECOGNISED, State.SHADOWED):
            continue
        message = (
            f"fix {name} is {state.value}: {reason}. A resume may fail or drift. Check with "
            f"`megatron-ckpt-fix selftest`, or accept it with MEGATRON_CKPT_FIX_DISABLE={name}"
        )
        from .runtime import report  # Here, since `logging` is slow to import.

        if may_raise:
            report.raise_if_strict(message)
        if (name, state) not in _warned:
            _warned.add((name, state))
            report.log_warning(message)
    return found


@functools.cache
def _start_tracing() -> None:
    from .parity.hooks import Tracing

    Tracing(os.path.abspath(os.path.expanduser(os.environ[settings.TRACE].strip())))


@functools.cache
def _live() -> "Live":
    from .engine.live import Live  # Here, so that a process without Megatron never pays for it.

    return Live((*FIXES, _WATCH), _find_helper)


def _find_helper(module: str, name: str) -> object:
    if module == _WATCH.name:
        return _refresh
    return getattr(importlib.import_module(f"{__package__}.runtime.{module}"), name)


_hook = PostImportHook({module for fix in (*FIXES, _WATCH) for module in fix.modules}, _refresh)
