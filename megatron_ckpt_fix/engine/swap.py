"""Compiles new code for the functions of one module, and swaps it in and out."""

import __future__

import linecache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .plan import LocatedChange
from .rewrite import rewrite, split_lines
from .wrappers import reachable_functions

_ANNOTATIONS = __future__.annotations.compiler_flag
_ABSENT = object()


class _Original(NamedTuple):
    name: str
    code: CodeType


class PatchedModule:
    """Stands for a module's text. A reload makes new functions, and the old ones live on."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._steps: list[LocatedChange] = []
        self._originals: dict[FunctionType, _Original] = {}
        self._ours: dict[FunctionType, CodeType] = {}
        self._hidden: dict[str, Any] = {}  # What the helpers' names meant before.

    def function(self, module: ModuleType, step: LocatedChange) -> FunctionType | None:
        """The function that the step's source lines define, if its name still leads to it."""
        for function in reachable_functions(module, step.change.place.function):
            code = function.__code__
            if code is self._ours.get(function):
                code = self._originals[function].code
            if (code.co_filename, code.co_firstlineno) == (module.__file__, step.span.start + 1):
                return function
        return None

    def install(
        self, module: ModuleType, steps: list[LocatedChange], helpers: dict[str, object]
    ) -> None:
        """Afterwards the module has exactly these steps and helpers."""
        by_name = {step.change.place.function: step for step in steps}
        is_current = steps == self._steps
        for name, step in by_name.items():
            function = self.function(module, step)
            if function and function.__code__ is not self._ours.get(function):
                self._originals[function], is_current = _Original(name, function.__code__), False
        space = vars(module)
        for name, helper in helpers.items():
            if space.get(name) is not helper:
                self._hidden[name], space[name] = space.get(name, _ABSENT), helper
        if not is_current:
            self._swap(module, steps, by_name)
        for name in self._hidden.keys() - helpers.keys():
            if (before := self._hidden.pop(name)) is _ABSENT:
                space.pop(name, None)
            else:
                space[name] = before

    def _swap(
        self, module: ModuleType, steps: list[LocatedChange], by_name: dict[str, LocatedChange]
    ) -> None:
        lines = split_lines(rewrite(self._text, [step.splice for step in steps]))
        # The brackets tell tools such as coverage that this is no file.
        filename = f"<{module.__file__} (patched in memory)>"
        # Tracebacks, debuggers and `inspect` then show the lines that run.
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
        ours = {}
        for function, (name, stock) in self._originals.items():
            if function.__code__ is not stock and function.__code__ is not self._ours.get(function):
                continue  # Someone else has swapped it since.
            if name in by_name:
                ours[function] = _compile(
                    lines, _moved(by_name[name].span, steps), name, filename, stock
                )
            function.__code__ = ours.get(function, stock)
        self._steps, self._ours = steps, ours


def _compile(lines: list[str], span: range, name: str, filename: str, stock: CodeType) -> CodeType:
    """Compile one function out of a module's lines, at its own line numbers."""
    owner, _, function = name.rpartition(".")
    # The class statement gives a method its `super()` cell and its mangled names.
    header = "\n" * (span.start - 1) + f"class {owner}:\n" if owner else "\n" * span.start
    text = header + "".join(lines[span.start : span.stop])
    code = compile(text, filename, "exec", stock.co_flags & _ANNOTATIONS, dont_inherit=True)
    return _nested_code(_nested_code(code, owner) if owner else code, function)


def _nested_code(code: CodeType, name: str) -> CodeType:
    return next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)


def _moved(span: range, steps: list[LocatedChange]) -> range:
    """Where a function's lines are once the steps have been taken."""
    splices = {step.splice for step in steps}
    above = sum(splice.growth for splice in splices if splice.start <= span.start)
    within = sum(splice.growth for splice in splices if span.start < splice.start <= span.stop)
    return range(span.start + above, span.stop + above + within)
