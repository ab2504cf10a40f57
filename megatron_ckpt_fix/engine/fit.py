"""Whether a change is right where its anchor is. Each check gives the reason why not, or ""."""

import ast
import builtins
from collections.abc import Iterable

from . import names
from .fix import VENDORED, Change, Passage
from .match import parse
from .rewrite import Source


def unbound_problem(change: Change, source: Source, line: int, earlier: Iterable[Change]) -> str:
    """The fix's earlier changes to this function bind names too."""
    function = source.function(change.place.function)
    assert function
    above, local = names.locals_at(function, line)
    promised = (names.bound_by(other.code) for other in earlier if other.place == change.place)
    # What the replaced statement reads is as bound as it is on stock.
    known = above.union(change.helpers, names.needed_by(change.anchor), *promised)
    for name in sorted(names.needed_by(change.code) - known):
        if name in local or not _is_global(name, source, names.globals_read(function)):
            return f"has no `{name}` at that place"
    return ""


def clash_problem(change: Change, source: Source, line: int) -> str:
    function = source.function(change.place.function)
    assert function
    _, local = names.locals_at(function, line)
    for name in sorted(change.helpers):
        if name in local or (name in source.text and name in _own_globals(source)):
            return f"has a `{name}` of its own"
    for name in sorted(names.bound_by(change.code) - local):
        if name in source.text and name in names.globals_read(function):
            return f"uses `{name}` for something else"
    return ""


def passage_problem(passage: Passage, source: Source | None) -> str:
    function = source and source.function(passage.place.function)
    if not (source and function):
        return "cannot be found"
    for statement in passage.statements:
        if not source.find(passage.place.function, statement):
            return f"does not hold `{' '.join(statement.split())}`"
    expected = [name for each in passage.statements for name in names.bound_in(parse(each))]
    found = list(names.bound_in(function.body))
    for name in passage.only_here:
        if found.count(name) != expected.count(name):
            return f"sets `{name}` in a way of its own"
    return ""


def _is_global(name: str, source: Source, read: set[str]) -> bool:
    # The module is parsed last, since that is slow.
    return name in vars(builtins) or name in read or name in _own_globals(source)


def _own_globals(source: Source) -> set[str]:
    """Without the helpers that `patch` has imported."""
    if source.syntax_error():
        return set()
    return set(names.bound_in(node for node in source.tree.body if not _imports_helper(node)))


def _imports_helper(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and VENDORED in (node.module or "").split(".")
