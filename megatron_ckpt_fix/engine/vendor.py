"""The helper modules that a patched tree carries, so that it works without this package."""

import ast
import functools
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .folder import Folder
from .rewrite import Source


class Helpers(NamedTuple):
    """A helper module is named by its dotted path below `origin`, such as "exact.buckets"."""

    origin: Path  # Our folder of helper modules.
    package: str  # What that folder is called in a patched tree.
    apart: tuple[str, ...] = ()  # Packages that may run on an unpatched one, so get a copy too.
    notice: str = ""  # The comment that each copy starts with.
    retired: frozenset[str] = frozenset()  # Modules that only earlier releases of ours had.

    def for_module(self, module: str) -> "Helpers":
        home = next((package for package in self.apart if module.startswith(f"{package}.")), None)
        name = self.package.rpartition(".")[2]
        return self._replace(package=f"{home}.{name}") if home else self

    def needed_by(self, module: str, folder: Folder) -> dict[str, str]:
        """The helper module and all that it imports, by their paths in the tree."""
        modules = sorted(_with_imports(self.origin, module))
        return {folder.path_of(f"{self.package}.{each}"): each for each in modules}

    def changes_for(self, needed: dict[str, str], folder: Folder) -> dict[str, str | None]:
        """The files to write before the tree has the `needed` helpers. None removes a file."""
        changes: dict[str, str | None] = dict.fromkeys(self._retired_files(folder))
        for path, each in needed.items():
            if not self._is_ours(each, folder.source_at(path)):
                changes[path] = self.notice + _read(self.origin, each).text
        return changes

    def are_outdated(self, folder: Folder) -> bool:
        """Whether the tree carries a helper that differs from ours, or one that we have retired."""
        files = (file.relative_to(self.origin) for file in self.origin.rglob("*.py"))
        modules = [".".join(file.with_suffix("").parts) for file in files]
        for copy in (self, *(self.for_module(f"{package}.") for package in self.apart)):
            carried = {module: folder.source(f"{copy.package}.{module}") for module in modules}
            if any(theirs and not self._is_ours(name, theirs) for name, theirs in carried.items()):
                return True
            if copy._retired_files(folder):
                return True
        return False

    def retired_imports(self, source: Source) -> list[ast.ImportFrom]:
        """The statements by which a module of the tree imports from a retired helper module."""
        if self.package not in source.text or source.syntax_error():
            return []
        retired = {f"{self.package}.{module}" for module in self.retired}
        imports = (node for node in source.tree.body if isinstance(node, ast.ImportFrom))
        return [node for node in imports if node.module in retired]

    def _retired_files(self, folder: Folder) -> list[str]:
        if not folder.has_module(f"{self.package}.__init__"):
            return []
        modules = (f"{self.package}.{module}" for module in sorted(self.retired))
        return [folder.path_of(module) for module in modules if folder.has_module(module)]

    def _is_ours(self, module: str, theirs: Source | None) -> bool:
        """A reformatted copy counts. One from another release of ours does not."""
        ours = _read(self.origin, module)
        if theirs is None or not all(line in theirs.text for line in self.notice.splitlines()):
            return False
        if theirs.text == self.notice + ours.text:
            return True
        return not theirs.syntax_error() and ast.dump(ours.tree) == ast.dump(theirs.tree)


def _with_imports(origin: Path, module: str) -> set[str]:
    found, waiting = set(), [module]
    while waiting:
        each = waiting.pop()
        if each not in found:
            found.add(each)
            waiting += _imported_by(origin, each)
    return found


@functools.cache
def _imported_by(origin: Path, module: str) -> list[str]:
    """That includes the `__init__` of each package around it."""
    parents = module.split(".")[:-1]
    packages = [".".join([*parents[:depth], "__init__"]) for depth in range(len(parents) + 1)]
    named = _relative_imports(_read(origin, module).tree, ".".join(["origin", *parents]))
    modules = [name.partition(".")[2] for name in named]
    candidates = [*modules, *(f"{name}.__init__" for name in modules if name)]
    return packages + [name for name in candidates if name and _file(origin, name).is_file()]


def _relative_imports(tree: ast.Module, package: str) -> Iterable[str]:
    """Each dotted name that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            target = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield target
            yield from (f"{target}.{alias.name}" for alias in node.names)


@functools.cache
def _read(origin: Path, module: str) -> Source:
    return Source(_file(origin, module).read_text(encoding="utf-8"))


def _file(origin: Path, module: str) -> Path:
    return origin / f"{module.replace('.', '/')}.py"
