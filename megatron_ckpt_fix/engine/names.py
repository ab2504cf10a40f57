"""Which names a piece of code reads, and which are bound at a spot in a function."""

import ast
import functools
from collections.abc import Iterable, Iterator

from .match import Function, parse

_OWN_SCOPE = (ast.ClassDef, Function, ast.Lambda, ast.comprehension)


@functools.cache
def bound_by(code: str) -> frozenset[str]:
    return frozenset(bound_in(parse(code)))


@functools.cache
def needed_by(code: str) -> frozenset[str]:
    """The names that must be bound before the code runs."""
    return frozenset(_unbound_reads(parse(code), set()))


def bound_in(nodes: Iterable[ast.AST], before_line: int | None = None) -> Iterator[str]:
    """A name once for each time that it is bound, leaving out nested scopes."""
    for node in nodes:
        if before_line is not None and getattr(node, "lineno", 0) >= before_line:
            continue
        if name := _name_bound(node):
            yield name
        if not isinstance(node, _OWN_SCOPE):
            yield from bound_in(ast.iter_child_nodes(node), before_line)


@functools.lru_cache(maxsize=8)
def locals_at(function: Function, line: int) -> tuple[set[str], set[str]]:
    """The locals that are bound above that line, and all the locals that code there can see."""
    parameters = set(bound_in([function.args]))
    everywhere = _all_locals(function)
    if inner := _function_around(function.body, line):
        above, own = locals_at(inner, line)
        return above | (everywhere - own), own | everywhere  # It runs after its surroundings.
    return parameters.union(bound_in(function.body, line)), everywhere


@functools.lru_cache(maxsize=8)
def _all_locals(function: Function) -> set[str]:
    return set(bound_in([function.args, *function.body]))


@functools.lru_cache(maxsize=8)
def globals_read(function: Function) -> set[str]:
    """Names that the function reads, and that no scope within it binds."""
    nodes = list(ast.walk(function))
    return {node.id for node in nodes if isinstance(node, ast.Name)} - set(map(_name_bound, nodes))


def _function_around(nodes: Iterable[ast.AST], line: int) -> Function | None:
    for node in nodes:
        if isinstance(node, ast.stmt | ast.ExceptHandler) and (
            node.lineno < line <= (node.end_lineno or 0)
        ):
            if isinstance(node, Function):
                return node
            return _function_around(ast.iter_child_nodes(node), line)
    return None


def _name_bound(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    return node.name if isinstance(node, ast.ClassDef | Function | ast.ExceptHandler) else None


def _unbound_reads(nodes: Iterable[ast.AST], bound: set[str]) -> Iterator[str]:
    """Walks in the order of execution, so that `x = f(x)` needs an `x`."""
    for node in nodes:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield from {node.id} - bound
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield from {node.target.id} - bound
        elif isinstance(node, ast.Assign):
            children = [node.value, *node.targets]
        elif isinstance(node, ast.For | ast.comprehension):
            children.sort(key=lambda child: child is not node.iter)
        elif isinstance(node, ast.Lambda) or hasattr(node, "generators"):
            children.sort(
                key=lambda child: not isinstance(child, ast.comprehension | ast.arguments)
            )
            yield from _unbound_reads(children, set(bound))
            continue
        if name := _name_bound(node):
            bound.add(name)
        yield from _unbound_reads(children, bound)
