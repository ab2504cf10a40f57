"""What takes the place of an unknown object among a checkpoint's arguments and configs."""

import _compat_pickle
import pkgutil
from typing import Any, NoReturn

from ... import settings
from ...errors import CheckpointFixError


class PlaceholderUsed(CheckpointFixError, AttributeError):
    """An `AttributeError`, so that code which only probes with `hasattr` goes on."""


class Placeholder:
    """It can be printed, copied, compared and saved. Any other use raises, and names the class.

    It is saved as the object that it replaces, so nothing is lost to a reader who trusts that.
    """

    __slots__ = ("_dotted", "_parts")
    _dotted: str
    _parts: list[Any]  # As `__reduce__` gives them, but with lists for its two iterators.

    def __init__(self, dotted: str, parts: list[Any]) -> None:
        object.__setattr__(self, "_dotted", dotted)
        object.__setattr__(self, "_parts", parts)

    def __repr__(self) -> str:
        return f"<placeholder for {self._dotted!a}>"

    def __copy__(self) -> "Placeholder":
        return self

    def __deepcopy__(self, memo: object) -> "Placeholder":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return (*self._parts[:3], *map(iter, self._parts[3:]))

    def _used(self, *arguments: object, **keywords: object) -> NoReturn:
        raise PlaceholderUsed(
            f"this is a placeholder for {self._dotted!a}, which a checkpoint names but which is "
            f"not on the allowlist. If you trust it, add it to {settings.ALLOW} and load again"
        )

    # No `__iter__`, which would pass for a container: a loop falls back on `__getitem__`.
    __getattr__ = __setattr__ = __call__ = __getitem__ = __setitem__ = __len__ = __bool__ = _used
    __index__ = __float__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _used
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _used
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _used


def for_name(dotted: str, module: str, name: str) -> Placeholder:
    """Pickle cannot write a name without importing it, so this is saved as a call to look it up."""
    today = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    address = ":".join(_compat_pickle.NAME_MAPPING.get((module, name), today))
    return Placeholder(dotted, [pkgutil.resolve_name, (address,)])
