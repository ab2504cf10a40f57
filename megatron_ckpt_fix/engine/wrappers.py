"""Finds a function behind its name, through the decorators and wrappers that may stand there."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

_MOST_OBJECTS = 2000  # A replacement that never calls the original may refer to half of torch.
_MOST_ITEMS = 100  # Of a list or dict in which a framework keeps its originals.


def reachable_functions(module: ModuleType, name: str) -> Iterator[FunctionType]:
    """What "function" or "Class.method" is now, then the functions that it holds, nearest first."""
    owner = target = module
    for part in name.split("."):
        own = getattr(target, "__dict__", {})  # Far quicker, and this runs at each save and load.
        found = own[part] if part in own else inspect.getattr_static(target, part, None)
        owner, target = target, found
    waiting: collections.deque[object] = collections.deque([target])
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.popleft()
        if id(item) not in seen:
            seen[id(item)] = item
            if type(item) is FunctionType:
                yield item
                waiting += _used_by(item, owner)
            else:
                waiting += _held_by(item)


def _used_by(function: FunctionType, owner: object) -> list[object]:
    """Not its `__wrapped__`: a replacement may use `functools.wraps` only to borrow the name."""
    names = _names_in(function.__code__)
    held = [function.__globals__[name] for name in names if name in function.__globals__]
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            held.append(cell.cell_contents)
    spaces = [_namespace(each) for each in (owner, function, *held)]  # As in `self._original()`.
    if "super" in names and isinstance(owner, type):  # A subclass has taken the class's name.
        spaces += map(_namespace, owner.__mro__[1:])
    return held + [space[name] for space in spaces for name in names if name in space]


def _held_by(item: object) -> list[object]:
    kind = type(item)  # Not `isinstance`, which proxies answer for what they wrap.
    if kind in (dict, list, tuple):
        items = item.values() if kind is dict else item  # type: ignore[attr-defined]
        return list(items) if len(items) <= _MOST_ITEMS else []  # type: ignore[arg-type]
    if issubclass(kind, functools.partial | functools.partialmethod):
        return [getattr(item, name) for name in ("func", "args", "keywords")]
    if kind is MethodType:
        return [item.__func__, *_namespace(item.__self__).values()]  # type: ignore[attr-defined]
    if issubclass(kind, type | ModuleType) or not (callable(item) or hasattr(kind, "__get__")):
        return []
    # `staticmethod`, a cache, a mock, or an instance of a wrapper class.
    has_slot = inspect.getattr_static(kind, "__wrapped__", None) is not None
    wrapped = [getattr(item, "__wrapped__", None)] if has_slot else []
    return [*wrapped, *_namespace(item).values(), vars(kind).get("__call__")]


def _namespace(item: object) -> dict[str, object]:
    """Read without running the object's code, which in a lazy module would import things."""
    try:
        return object.__getattribute__(item, "__dict__")  # type: ignore[no-any-return]
    except (AttributeError, TypeError):
        return {}


def _names_in(code: CodeType) -> list[str]:
    """With its strings, for `getattr(self, "_original")`."""
    names = [*code.co_names, *(c for c in code.co_consts if isinstance(c, str))]
    return names + [n for c in code.co_consts if isinstance(c, CodeType) for n in _names_in(c)]
