"""Calls back right after chosen modules are imported.

`wrapt` has such a hook, but importing it takes twice our whole budget for the import.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class PostImportHook:
    def __init__(self, modules: Collection[str], callback: Callable[[str], object]) -> None:
        self._modules = modules
        self._callback = callback
        self._searching: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules or name in self._searching:
            return None
        self._searching.add(name)  # Other hooks of this kind ask every finder again, us included.
        try:
            spec = find_spec(name, path, target)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any, callback: Callable[[str], object]) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module.__name__)


def find_spec(
    name: str, path: Sequence[str] | None, target: ModuleType | None = None
) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this does not import the module's parents."""
    finders = (finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
