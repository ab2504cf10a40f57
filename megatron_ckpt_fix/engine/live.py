"""Live delivery: swaps the code inside imported functions, so that every alias gets the fix."""

import sys
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from . import installed, swap
from .fix import Fix, Outcome, State
from .plan import Plan, Step, plan
from .rewrite import rewrite, split_lines


class _Installation(NamedTuple):
    """What was done to one module."""

    module: ModuleType
    steps: list[Step]
    swaps: dict[FunctionType, tuple[CodeType, CodeType]]  # Stock code, and ours.
    helpers: set[str]


class Live:
    def __init__(self, fixes: Sequence[Fix], find_helper: Callable[[str, str], object]) -> None:
        self._fixes = fixes
        self._find_helper = find_helper
        self._modules = sorted({module for fix in fixes for module in fix.modules})
        self._texts: dict[str, str | None] = {}
        self._plans: dict[str, Plan] = {}
        self._active: set[str] = set()
        self._installed: dict[str, _Installation] = {}

    def sync(self, enabled: Collection[str], just_imported: str | None) -> dict[str, Outcome]:
        """Make the imported modules run exactly the enabled fixes, and say how each fix stands."""
        loaded = {
            name: sys.modules[name]
            for name in self._modules
            if name == just_imported or _is_imported(name)
        }
        if just_imported:  # Perhaps for the second time, or from a folder just put on the path.
            self._uninstall(just_imported)
            if installed.read(just_imported) != self._texts.get(just_imported):
                self._plans.clear()
        if loaded and not self._plans:
            self._make_plans()

        outcomes = {fix.name: self._judge(fix, fix.name in enabled, loaded) for fix in self._fixes}
        # A fix that is shadowed later stays: whatever replaced the function may still call it.
        self._active = {
            name
            for name, (state, _) in outcomes.items()
            if state is State.APPLIED or (state is State.SHADOWED and name in self._active)
        }
        wanted = [s for name, p in self._plans.items() if name in self._active for s in p.steps]
        for name, module in loaded.items():
            steps = [step for step in wanted if step.change.place.module == name]
            current = self._installed.get(name)
            if steps != (current.steps if current else []):
                self._uninstall(name)
                self._install(module, steps)
        return outcomes

    def _make_plans(self) -> None:
        tree = installed.InstalledTree()
        self._plans = {fix.name: plan(fix, tree) for fix in self._fixes}
        sources = {name: tree.source(name) for name in self._modules}
        self._texts = {name: source.text if source else None for name, source in sources.items()}

    def _judge(self, fix: Fix, enabled: bool, loaded: dict[str, ModuleType]) -> Outcome:
        if not fix.modules & loaded.keys() and not self._is_needless(fix):
            return Outcome(State.PENDING if enabled else State.DISABLED)
        found = self._plans[fix.name]
        if not enabled and found.state is not State.IN_SOURCE:
            return Outcome(State.DISABLED)
        if found.state is not State.PENDING:
            return Outcome(found.state, found.reason)
        for step in found.steps:
            place = step.change.place
            if place.module in loaded and not self._function(loaded[place.module], step):
                return Outcome(State.SHADOWED, f"something else has replaced {place}")
        return Outcome(State.APPLIED)

    def _is_needless(self, fix: Fix) -> bool:
        """It need not wait for a module that this release may not even have."""
        found = self._plans.get(fix.name)
        in_use = any(edit.changes[0].place.package in sys.modules for edit in fix.edits)
        return in_use and found is not None and found.state is State.FIXED_UPSTREAM

    def _function(self, module: ModuleType, step: Step) -> FunctionType | None:
        """The function that the step's source lines define, if its name still leads to it."""
        current = self._installed.get(module.__name__)
        for function in swap.call_chain(module, step.change.place.function):
            code = function.__code__
            if current and function in current.swaps and code is current.swaps[function][1]:
                return function
            if (code.co_filename, code.co_firstlineno) == (module.__file__, step.span.start + 1):
                return function
        return None

    def _install(self, module: ModuleType, steps: list[Step]) -> None:
        if not steps:
            return
        text = self._texts[module.__name__] or ""
        lines = split_lines(rewrite(text, [step.splice for step in steps]))
        filename = f"{module.__file__} (patched in memory)"
        swaps = {}
        for step in {step.change.place: step for step in steps}.values():
            if function := self._function(module, step):
                name, stock = step.change.place.function, function.__code__
                ours = swap.compile_function(lines, _moved(step.span, steps), name, filename, stock)
                swaps[function] = stock, ours
        uses = [use.split(".") for step in steps for use in step.change.uses]
        helpers = {name: self._find_helper(home, name) for home, name in uses}
        added = helpers.keys() - vars(module).keys()  # A partly patched tree imports some itself.

        self._installed[module.__name__] = _Installation(module, steps, swaps, added)
        swap.register_source(filename, lines)
        vars(module).update({name: helpers[name] for name in added})
        for function, (_, ours) in swaps.items():
            function.__code__ = ours

    def _uninstall(self, name: str) -> None:
        if current := self._installed.pop(name, None):
            for function, (stock, ours) in current.swaps.items():
                if function.__code__ is ours:
                    function.__code__ = stock
            for helper in current.helpers:
                vars(current.module).pop(helper, None)


def _is_imported(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def _moved(span: range, steps: list[Step]) -> range:
    """Where a function's lines are once the steps have been taken."""
    splices = {step.splice for step in steps}
    above = sum(splice.growth for splice in splices if splice.start <= span.start)
    within = sum(splice.growth for splice in splices if span.start < splice.start <= span.stop)
    return range(span.start + above, span.stop + above + within)
