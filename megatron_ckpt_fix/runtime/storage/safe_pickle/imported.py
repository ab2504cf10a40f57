"""Looks at what this process has already imported, without running any of its code.

`getattr`, `vars` and `isinstance` would run the hooks of a lazy module or of a metaclass.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any


def find(module: str, name: str) -> Any:
    """None if there is no such thing. The name may lead into classes, and to an enum's member."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        if is_class(found):
            found = (lookup(found, "_member_map_") or {}).get(part, lookup(found, part))
        elif issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        else:
            return None
    return found


def is_class(value: object) -> bool:
    return issubclass(type(value), type)


def lookup(cls: type, name: str) -> Any:
    """A class's attribute as it was defined, or None."""
    return _namespace(owner(cls, name) or object).get(name)


def owner(cls: type, name: str) -> type | None:
    """The class or base that defines it."""
    return next((base for base in bases(cls) if name in _namespace(base)), None)


def bases(cls: type) -> tuple[type, ...]:
    found: tuple[type, ...] = vars(type)["__mro__"].__get__(cls)
    return found


def _namespace(cls: type) -> Mapping[str, Any]:
    found: Mapping[str, Any] = vars(type)["__dict__"].__get__(cls)
    return found
