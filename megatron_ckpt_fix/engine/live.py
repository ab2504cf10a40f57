"""Live delivery: swaps the code inside imported functions, so that every alias gets the fix."""

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from types import ModuleType

from . import installed
from .fix import Fix, Outcome, State, TooOld
from .plan import LocatedChange, Plan, plan_all
from .swap import PatchedModule


class Live:
    def __init__(
        self,
        fixes: Sequence[Fix],
        find_helper: Callable[[str, str], object],
        too_old: TooOld | None = None,
    ) -> None:
        self._fixes, self._find_helper, self._too_old = fixes, find_helper, too_old
        self._modules = sorted({module for fix in fixes for module in fix.modules})
        self._lock = threading.RLock()
        self._texts: dict[str, str | None] = {}
        self._absent: set[str] = set()  # Packages that were not on the path at planning.
        self._plans: dict[str, Plan] = {}
        self._active: set[str] = set()
        self._patched: dict[str, PatchedModule] = {}
        self._helpers: dict[str, object] = {}

    def sync(self, enabled: Collection[str], just_imported: str | None) -> dict[str, Outcome]:
        """Make the imported modules run exactly the enabled fixes, and say how each fix stands."""
        while True:
            with self._lock:
                loaded = self._look(just_imported)
                outcomes = self._judge_all(enabled, loaded)
                # A fix that is shadowed later stays: its replacement may still call the function.
                self._active = {
                    name
                    for name, (state, _) in outcomes.items()
                    if state is State.APPLIED or (state is State.SHADOWED and name in self._active)
                }
                wanted = {name: self._wanted(name, bool(enabled)) for name in loaded}
                lacking = {use for _, uses in wanted.values() for use in uses} - set(self._helpers)
                if not lacking:
                    for name, (steps, uses) in wanted.items():
                        helpers = {use.rpartition(".")[2]: self._helpers[use] for use in uses}
                        self._patched[name].install(loaded[name], steps, helpers)
                    return outcomes
            # Without our lock: another thread may be waiting for it within an import.
            for use in sorted(lacking):
                self._helpers[use] = self._find_helper(*use.rsplit(".", 1))

    def _look(self, just_imported: str | None) -> dict[str, ModuleType]:
        """The imported modules. Plans again if they are not the ones that were planned for."""
        loaded = {
            name: sys.modules[name]
            for name in self._modules
            if name == just_imported or _is_imported(name)
        }
        # Perhaps for the second time, or from a folder that was just put on the path.
        is_other = just_imported and installed.read(just_imported) != self._texts.get(just_imported)
        if loaded and (not self._plans or is_other or self._absent & sys.modules.keys()):
            self._make_plans()
        return loaded

    def _make_plans(self) -> None:
        tree = installed.InstalledTree()
        self._plans = plan_all(self._fixes, tree, self._too_old)
        packages = {package for fix in self._fixes for package in fix.packages}
        self._absent = {p for p in packages if not tree.has_package(p) and p not in sys.modules}
        for name in self._modules:
            source = tree.source(name)
            text = source.text if source else None
            if name not in self._patched or text != self._texts[name]:
                self._texts[name], self._patched[name] = text, PatchedModule(text or "")

    def _wanted(self, module: str, is_on: bool) -> tuple[list[LocatedChange], set[str]]:
        """The steps, and the helpers. A patched tree gets ours too, so that there is one copy."""
        plans = self._plans.items()
        steps = [s for name, plan in plans if name in self._active for s in plan.steps]
        steps = [step for step in steps if step.change.place.module == module]
        present = [c for _, plan in plans for c in plan.present if c.place.module == module]
        changes = [*(step.change for step in steps), *(present if is_on else ())]
        return steps, {use for change in changes for use in change.uses}

    def _judge_all(
        self, enabled: Collection[str], loaded: dict[str, ModuleType]
    ) -> dict[str, Outcome]:
        found = {fix.name: self._judge(fix, fix.name in enabled, loaded) for fix in self._fixes}
        for fix in self._fixes:
            for needed in found.keys() & fix.relies_on:
                state, (other, why) = found[fix.name].state, found[needed]
                if (state, other) == (State.APPLIED, State.SHADOWED):
                    reason = f"{why}, and with it {needed}, which this fix needs"
                    found[fix.name] = Outcome(State.SHADOWED, reason)
                is_wanted = state in (State.APPLIED, State.PENDING)
                if is_wanted and other is State.DISABLED and needed in fix.needs:
                    reason = f"it does nothing without {needed}, which is disabled"
                    found[fix.name] = Outcome(State.DISABLED, reason)
        return found

    def _judge(self, fix: Fix, enabled: bool, loaded: dict[str, ModuleType]) -> Outcome:
        if not fix.modules & loaded.keys() and not self._is_settled(fix):
            return Outcome(State.PENDING if enabled else State.DISABLED)
        found = self._plans[fix.name]
        if not enabled and found.state is not State.IN_SOURCE:
            return Outcome(State.DISABLED)
        if found.state is not State.PENDING:
            return Outcome(found.state, found.reason)
        for step in found.steps:
            name = step.change.place.module
            if name in loaded and not self._patched[name].function(loaded[name], step):
                return Outcome(State.SHADOWED, f"something else has replaced {step.change.place}")
        return Outcome(State.APPLIED)

    def _is_settled(self, fix: Fix) -> bool:
        """It need not wait for a module that this release may not even have."""
        found = self._plans.get(fix.name)
        in_use = any(package in sys.modules for package in fix.packages)
        if not (in_use and found):
            return False
        is_too_old = self._too_old is not None and found.reason == self._too_old.reason
        return is_too_old or found.state is State.FIXED_UPSTREAM


def _is_imported(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)
