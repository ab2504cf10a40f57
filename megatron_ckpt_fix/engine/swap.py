"""Finds the function object behind a name, and compiles new code that fits into it."""

import __future__

import inspect
import linecache
from types import CodeType, FunctionType, ModuleType

_ANNOTATIONS = __future__.annotations.compiler_flag


def call_chain(module: ModuleType, name: str) -> list[FunctionType]:
    """The functions that a call of "function" or "Class.method" runs, outermost first."""
    target: object = module
    for part in name.split("."):
        own = getattr(target, "__dict__", {})  # Far quicker, and this runs at each save and load.
        target = own[part] if part in own else inspect.getattr_static(target, part, None)
    chain: list[object] = []
    while target is not None and not any(target is seen for seen in chain):
        chain.append(target)
        inner = getattr(target, "__wrapped__", None)
        # A replacement may borrow the name with `functools.wraps`, and never call the original.
        if inner is not None and type(target) is FunctionType and not _refers_to(target, inner):
            break
        target = inner
    return [link for link in chain if type(link) is FunctionType]


def compile_function(
    lines: list[str], span: range, name: str, filename: str, stock: CodeType
) -> CodeType:
    """Compile one function out of a module's lines, at its own line numbers."""
    owner, _, function = name.rpartition(".")
    # The class statement gives a method its `super()` cell and its mangled names.
    header = "\n" * (span.start - 1) + f"class {owner}:\n" if owner else "\n" * span.start
    text = header + "".join(lines[span.start : span.stop])
    code = compile(text, filename, "exec", stock.co_flags & _ANNOTATIONS, dont_inherit=True)
    return _nested_code(_nested_code(code, owner) if owner else code, function)


def register_source(filename: str, lines: list[str]) -> None:
    """Tracebacks, debuggers and `inspect` then show the lines that run."""
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def _refers_to(function: FunctionType, value: object) -> bool:
    held = [function.__globals__.get(name) for name in function.__code__.co_names]
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            continue
    return any(item is value for item in held)


def _nested_code(code: CodeType, name: str) -> CodeType:
    return next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
