"""The pure rewrite that every delivery uses: changes become splices of whole lines."""

import ast
import copy
import functools
import io
import textwrap
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from .fix import After, Before, Change, ReplaceEvery
from .match import Function, all_functions, find_function, find_runs, find_statements, without
from .outline import parse_function


class Splice(NamedTuple):
    """Lines `start` to `stop` (from 0, `stop` excluded) give way to `lines`."""

    start: int
    stop: int
    lines: tuple[str, ...]

    @property
    def growth(self) -> int:
        return len(self.lines) - (self.stop - self.start)


class Source:
    """A module's text, parsed on first use."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lines = split_lines(text)
        self._functions: dict[str, Function | None] = {}

    @functools.cached_property
    def tree(self) -> ast.Module:
        with warnings.catch_warnings():  # The import has already warned of odd escapes.
            warnings.simplefilter("ignore")
            return ast.parse(self.text.removeprefix("\ufeff"))

    def syntax_error(self) -> Exception | None:
        try:
            _ = self.tree
        except (SyntaxError, ValueError) as error:
            return error
        return None

    def function(self, name: str) -> Function | None:
        if name not in self._functions:
            found = None
            if all(part in self.text for part in name.split(".")):
                found = parse_function(self.lines, name)
                if not found and not self.syntax_error():
                    found = find_function(self.tree, name)
            self._functions[name] = found
        return self._functions[name]

    def span(self, function: str) -> range | None:
        """The function's lines, decorators included."""
        if node := self.function(function):
            return range(_first_line(node), node.end_lineno or 0)
        return None

    def find(self, function: str, pattern: str, inside: str = "") -> list[ast.stmt]:
        node = self.function(function)
        return find_statements(node, pattern, inside) if node else []

    def without(self, changes: Iterable[Change]) -> "Source":
        """For matching only: as if the code of these changes were not in their functions."""
        view = copy.copy(self)
        view._functions = dict(self._functions)
        for change in changes:
            if node := view.function(change.place.function):
                runs = find_runs(node, change.code, change.inside)
                ours = {statement for run in runs for statement in run}
                view._functions[change.place.function] = without(node, ours) if ours else node
        return view

    def holders(self, *patterns: str) -> set[str]:
        """The functions of the module that hold all these statements."""
        functions = () if self.syntax_error() else all_functions(self.tree)
        return {
            name
            for name, node in functions
            if all(find_statements(node, pattern) for pattern in patterns if pattern)
        }

    def splices_for(self, change: Change) -> list[Splice]:
        """Where the change goes, if its anchor is unambiguous and has its lines to itself."""
        found = self.find(change.place.function, change.anchor, change.inside)
        if len(found) > 1 and not isinstance(change, ReplaceEvery):
            return []
        if change.given and not self.find(change.place.function, change.given):
            return []
        splices = [splice for node in found if (splice := self._splice_at(node, change))]
        return splices if len(splices) == len(found) else []

    def _splice_at(self, node: ast.stmt, change: Change) -> Splice | None:
        start, stop = _first_line(node), node.end_lineno or 0
        # Columns count UTF-8 bytes.
        head = self.lines[node.lineno - 1].encode()
        indent = head[: node.col_offset].decode()
        tail = self.lines[stop - 1].encode()[node.end_col_offset :].decode().rstrip("\r\n")
        shares_line = indent.strip() or tail.strip()[:1] not in ("", "#")
        if shares_line or head[node.col_offset :].split()[0].split(b"(")[0] == b"elif":
            return None
        code = textwrap.indent(textwrap.dedent(change.code).strip("\n"), indent).split("\n")
        if isinstance(change, After):
            start = stop
        elif isinstance(change, Before):
            while _is_comment(self.lines[start - 1]):
                start -= 1
            stop = start
        else:
            code[-1] += tail
        return self.splice_of(start, stop, code)

    def splice_for_import(self, module: str, name: str) -> Splice | None:
        """Adds `from module import name` among the leading imports, unless it is there."""
        body = self.tree.body
        froms = (node for node in body if isinstance(node, ast.ImportFrom))
        if any(n.module == module and name in (alias.name for alias in n.names) for n in froms):
            return None
        line = (body[0].end_lineno or 0) if ast.get_docstring(self.tree) is not None else 0
        for node in body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                break
            if isinstance(node, ast.ImportFrom) and _sorts_after(node, module):
                line = node.lineno - 1
                while line and _is_comment(self.lines[line - 1]) and node is not body[0]:
                    line -= 1
                break
            if isinstance(node, ast.Import | ast.ImportFrom):
                line = node.end_lineno or 0
        return self.splice_of(line, line, [f"from {module} import {name}"])

    def splice_of(self, start: int, stop: int, code: list[str]) -> Splice:
        return Splice(start, stop, tuple(line + newline_of(self.text) for line in code))


def rewrite(text: str, splices: Iterable[Splice]) -> str:
    """Apply splices that were all found in `text`. Those at one spot keep their order."""
    lent = "" if text.endswith(("\n", "\r")) else newline_of(text)
    lines = split_lines(text + lent)
    result: list[str] = []
    done = 0
    for start, stop, new in sorted(dict.fromkeys(splices), key=lambda s: (s.start, s.stop)):
        if start < done:
            raise ValueError(f"two edits overlap at line {start + 1}")
        result += [*lines[done:start], *new]
        done = stop
    return "".join(result + lines[done:]).removesuffix(lent)


def newline_of(text: str) -> str:
    return "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"


def split_lines(text: str) -> list[str]:
    """As Python's parser counts lines: `str.splitlines` also breaks at form feeds and the like."""
    return io.StringIO(text, newline="").readlines()


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1


def _is_comment(line: str) -> bool:
    closes_string = '"""' in line or "'''" in line
    return line.lstrip().startswith("#") and not closes_string


def _sorts_after(node: ast.ImportFrom, module: str) -> bool:
    other = node.module or ""
    return node.level > 0 or (other.split(".")[0] == module.split(".")[0] and other > module)
