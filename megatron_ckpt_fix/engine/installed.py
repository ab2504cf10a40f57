"""The source of importable modules, read without importing them."""

import importlib.machinery
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

from .rewrite import Source


class InstalledTree:
    def __init__(self) -> None:
        self._sources: dict[str, Source | None] = {}
        self._packages: dict[str, bool] = {}

    def has_package(self, package: str) -> bool:
        if package not in self._packages:
            self._packages[package] = _find(package) is not None
        return self._packages[package]

    def has_module(self, module: str) -> bool:
        return _find(module) is not None

    def source(self, module: str) -> Source | None:
        if module not in self._sources:
            text = read(module)
            self._sources[module] = None if text is None else Source(text)
        return self._sources[module]


def read(module: str) -> str | None:
    spec = _find(module)
    get_source = getattr(spec and spec.loader, "get_source", None)
    try:
        return get_source(module) if get_source else None
    except ImportError:  # How a loader says that the file is gone.
        return None


def _find(module: str) -> ModuleSpec | None:
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    parent, _, name = module.rpartition(".")
    path: Sequence[str] | None = None
    if parent:
        spec = _find(parent)
        if not spec or not spec.submodule_search_locations:
            return None
        path = list(spec.submodule_search_locations)
    # Given a dotted name, the finder would look for a namespace package's parent in sys.modules.
    known_parent = not parent or parent in sys.modules
    spec = importlib.machinery.PathFinder.find_spec(module if known_parent else name, path)
    if spec and not known_parent and spec.loader:
        return importlib.machinery.PathFinder.find_spec(module, path)
    return spec
