"""The helper modules that a patched tree carries, so that it works without this package."""

import ast
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .folder import Folder
from .rewrite import Source


class Helpers(NamedTuple):
    origin: Path  # Our folder of helper modules.
    package: str  # What that folder is called in a patched tree.
    apart: tuple[str, ...] = ()  # Packages that may run on an unpatched one, so get a copy too.

    def for_module(self, module: str) -> "Helpers":
        home = next((package for package in self.apart if module.startswith(f"{package}.")), None)
        name = self.package.rpartition(".")[2]
        return self._replace(package=f"{home}.{name}") if home else self

    def lacking(self, modules: Iterable[str], folder: Folder) -> dict[str, str]:
        """The files, by path, that the tree needs before it can import these modules."""
        files = {}
        for module in sorted(self._with_imports(set(modules))):
            ours = _read(self.origin / f"{module}.py")
            theirs = folder.source(f"{self.package}.{module}")
            if not (theirs and _is_same(ours, theirs)):
                files[folder.path_of(f"{self.package}.{module}")] = ours.text
        return files

    def are_outdated(self, folder: Folder) -> bool:
        """Whether the tree carries a helper that differs from ours."""
        copies = [self, *(self.for_module(f"{package}.") for package in self.apart)]
        return any(
            not _is_same(_read(file), theirs)
            for file in self.origin.glob("*.py")
            for each in copies
            if (theirs := folder.source(f"{each.package}.{file.stem}"))
        )

    def _with_imports(self, modules: set[str]) -> set[str]:
        found = modules | {"__init__"} if modules else set()
        for module in modules:
            found |= _siblings_imported(self.origin / f"{module}.py")
        return found if found == modules else self._with_imports(found)


def _is_same(ours: Source, theirs: Source) -> bool:
    """A reformatted copy stays; one from another release of ours does not."""
    if ours.text == theirs.text:
        return True
    return not theirs.syntax_error() and ast.dump(ours.tree) == ast.dump(theirs.tree)


@functools.cache
def _siblings_imported(file: Path) -> set[str]:
    found: set[str] = set()
    for node in ast.walk(_read(file).tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            found |= {node.module} if node.module else {alias.name for alias in node.names}
    return found


@functools.cache
def _read(file: Path) -> Source:
    return Source(file.read_text(encoding="utf-8"))
