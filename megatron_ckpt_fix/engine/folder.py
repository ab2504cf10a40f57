"""A source tree on disk, with changes held in memory until they are committed."""

import functools
from pathlib import Path, PurePosixPath

from .rewrite import Source

_parse = functools.lru_cache(maxsize=64)(Source)


class TreeError(Exception):
    """The tree cannot be changed as asked. The message names the fix or the file."""


class Folder:
    """Paths are relative to `root`, with forward slashes. A text of None is an absent file."""

    def __init__(self, root: Path, bases: dict[str, str]) -> None:
        """`bases` gives, for each package in the tree, the folder that it is imported from."""
        self.root = root
        self._bases = bases
        self._written: dict[str, str | None] = {}
        self._on_disk = functools.cache(self._read_file)

    def copy(self) -> "Folder":
        """For changes that are only tried out."""
        other = Folder(self.root, self._bases)
        other._written, other._on_disk = dict(self._written), self._on_disk
        return other

    def has_package(self, package: str) -> bool:
        return package in self._bases

    def has_module(self, module: str) -> bool:
        return self.source(module) is not None

    def path_of(self, module: str) -> str:
        base = next(
            b for package, b in self._bases.items() if f"{module}.".startswith(f"{package}.")
        )
        return f"{PurePosixPath(base, *module.split('.'))}.py"

    def source(self, module: str) -> Source | None:
        if not any(module.startswith(f"{package}.") for package in self._bases):
            return None
        return self.source_at(self.path_of(module))

    def source_at(self, path: str) -> Source | None:
        text = self.read(path)
        return None if text is None else _parse(text)

    def read(self, path: str) -> str | None:
        return self._written[path] if path in self._written else self._on_disk(path)

    def write(self, path: str, text: str | None) -> None:
        self._written[path] = text

    def changes(self) -> dict[str, bytes | None]:
        return {
            path: None if text is None else encode(text)
            for path, text in self._written.items()
            if text != self._on_disk(path)
        }

    def _read_file(self, path: str) -> str | None:
        try:
            return inside(self.root, path).read_bytes().decode(errors="surrogateescape")
        except FileNotFoundError:
            return None


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def inside(root: Path, path: str) -> Path:
    """Paths also come from files in the tree, which must not lead out of it."""
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise TreeError(f"{path} is outside {root}")
    return root / path
