"""Connects the fixes, the user's settings and the live engine for this process."""

import importlib
import os
import sys
from _thread import allocate_lock  # `threading` is slow to import.
from typing import TYPE_CHECKING, cast

from . import _patched_trees
from .engine.fix import Before, Edit, Fix, Outcome, Place, State
from .engine.import_hook import PostImportHook
from .fixes import FIXES, NAMES_BY_TIER
from .fixes._too_old import TOO_OLD
from .runtime import kinds, settings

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

_MODULES = {module for fix in (*FIXES, _WATCH) for module in fix.modules}
_OF_TORCH = [module for module in _MODULES if module.startswith("torch.")]


def apply() -> None:
    """Turn on every fix that `MEGATRON_CKPT_FIX_DISABLE` does not name. Harmless to repeat."""
    _switch.enable(_wanted())
    if os.environ.get(settings.TRACE, "").strip():
        _switch.start_tracing()


def revert() -> None:
    """Give Megatron its own code back, until `apply()` is called."""
    _switch.enable(set())


def status() -> dict[str, str]:
    """Each fix's name and state. Warns of problems, but does not raise even in strict mode."""
    return {name: each.state.value for name, each in _switch.refresh(may_raise=False).items()}


def is_enabled(name: str) -> bool:
    return name in _switch.enabled


def apply_and_report() -> dict[str, Outcome]:
    """As `apply`, but problems are returned even in strict mode."""
    _switch.enable(_wanted(), may_raise=False)
    return _switch.refresh(may_raise=False)


def started_as_command() -> bool:
    """The command line applies the fixes itself, to turn a bad setting into one clear line."""
    arguments: list[str] = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":
        return sys.orig_argv[-len(arguments)].removeprefix("-m") == __package__
    return os.path.basename(arguments[0]) == "megatron-ckpt-fix"


def _wanted() -> set[str]:
    settings.strict_kinds()  # A mistyped value fails now, not at the first warning.
    settings.report_file()
    settings.allowed()
    settings.missing_allowed()
    settings.recovers()
    return {fix.name for fix in FIXES} - settings.disabled(NAMES_BY_TIER)


class _Switch(PostImportHook):
    """The one holder of this process's state. Any thread may use it."""

    is_megatron_ckpt_fix = True

    def __init__(self) -> None:
        super().__init__({*_MODULES, *_patched_trees.WATCHED}, self.refresh)
        self.enabled: set[str] = set()
        self._lock = allocate_lock()  # Never held during an import, which could deadlock.
        self._warned: set[str] = set()
        self._live: Live | None = None
        self._is_tracing = False

    def enable(self, names: set[str], may_raise: bool = True) -> None:
        wanted = names | {_WATCH.name} if names else names
        with self._lock:  # In place, and never emptied on the way: another thread may be reading.
            self.enabled |= wanted
            self.enabled &= wanted
            if names:
                self.install()
            else:
                self.remove()
        if any(module in sys.modules for module in ("megatron", *_OF_TORCH)):
            self.refresh(may_raise=may_raise)

    def refresh(self, imported: str | None = None, may_raise: bool = True) -> dict[str, Outcome]:
        from .engine.live import Live  # Here, so that a process without Megatron never pays.

        with self._lock:
            self._live = self._live or Live((*FIXES, _WATCH), self._find_helper, TOO_OLD)
        if self.enabled:
            _patched_trees.share_state()
        found = self._live.sync(self.enabled, imported if imported in _MODULES else None)
        del found[_WATCH.name]
        for name, outcome in found.items():
            if outcome.state in (State.UNRECOGNISED, State.SHADOWED):
                self._warn(name, outcome, may_raise)
        return found

    def start_tracing(self) -> None:
        from .parity.hooks import Tracing

        with self._lock:
            was_tracing, self._is_tracing = self._is_tracing, True
        if not was_tracing:
            Tracing(os.path.abspath(os.path.expanduser(os.environ[settings.TRACE].strip())))

    def _warn(self, name: str, outcome: Outcome, may_raise: bool) -> None:
        from .runtime import log  # Here, since `logging` is slow to import.

        topic = f"fix {name} is {outcome.state.value}"
        message = (
            f"{topic}: {outcome.reason}. A resume may fail or drift. Check with "
            f"`megatron-ckpt-fix selftest`, or accept it with {settings.DISABLE}={name}"
        )
        if outcome.reason == TOO_OLD.reason:
            topic = outcome.reason
            message = (
                f"{topic}, so it is left as it is. Upgrade it, or accept that with "
                f"{settings.DISABLE}=all"
            )
        if may_raise:
            log.raise_if_strict(message, kinds.FIXES)
        with self._lock:
            is_new = topic not in self._warned
            self._warned.add(topic)
        if is_new:
            log.log_warning(message, kinds.FIXES)

    def _find_helper(self, module: str, name: str) -> object:
        if module == _WATCH.name:
            return self.refresh
        return getattr(importlib.import_module(f"{__package__}.runtime.{module}"), name)


# If this module is run again, as by `importlib.reload`, the swaps made so far must stay known.
_switches = (each for each in sys.meta_path if "is_megatron_ckpt_fix" in vars(type(each)))
_switch = cast(_Switch, next(_switches, None) or _Switch())
