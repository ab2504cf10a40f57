"""Finds statements in a function by their syntax tree."""

import ast
import copy
import functools
import textwrap
from collections.abc import Collection, Iterator
from typing import TypeVar

Function = ast.FunctionDef | ast.AsyncFunctionDef
_Node = TypeVar("_Node", bound=ast.AST)
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
_SPELLING = ("ctx", "kind", "type_comment")


def find_function(tree: ast.Module, name: str) -> Function | None:
    """The one definition of "function" or "Class.method", if there is exactly one."""
    scope: ast.Module | ast.ClassDef | Function = tree
    for part in name.split("."):
        found = [n for n in scope.body if isinstance(n, ast.ClassDef | Function) and n.name == part]
        if len(found) != 1:
            return None
        scope = found[0]
    return scope if isinstance(scope, Function) else None


def all_functions(tree: ast.Module | ast.ClassDef) -> Iterator[tuple[str, Function]]:
    """Each "function" and "Class.method"."""
    for node in tree.body:
        if isinstance(node, Function):
            yield node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{name}", each) for name, each in all_functions(node))


def find_statements(function: Function, pattern: str, inside: str = "") -> list[ast.stmt]:
    """The first statement of each run of statements that matches the pattern."""
    return [run[0] for run in find_runs(function, pattern, inside)]


def find_runs(function: Function, pattern: str, inside: str = "") -> list[list[ast.stmt]]:
    wanted = parse(pattern)
    return [
        block[start : start + len(wanted)]
        for owner, field, block in _all_blocks(function)
        if not inside or (field == "body" and _matches(parse(inside)[0], owner))
        for start in range(len(block) - len(wanted) + 1)
        if type(block[start]) is type(wanted[0])
        if all(map(_matches, wanted, block[start : start + len(wanted)]))
    ]


def without(node: _Node, statements: Collection[ast.stmt]) -> _Node:
    """A copy that lacks these statements, at any depth."""
    node = copy.copy(node)
    for field in _BLOCKS:
        if block := getattr(node, field, None):
            setattr(node, field, [without(s, statements) for s in block if s not in statements])
    return node


@functools.cache
def parse(pattern: str) -> list[ast.stmt]:
    return ast.parse(textwrap.dedent(pattern)).body


@functools.lru_cache(maxsize=8)
def _all_blocks(function: Function) -> list[tuple[ast.AST, str, list[ast.stmt]]]:
    return list(_blocks(function))


def _blocks(owner: ast.AST) -> Iterator[tuple[ast.AST, str, list[ast.stmt]]]:
    for field in _BLOCKS:
        if block := getattr(owner, field, None):
            yield owner, field, block
            for child in block:
                yield from _blocks(child)


def _is_wildcard(pattern: object) -> bool:
    if isinstance(pattern, list):
        return (
            len(pattern) == 1
            and isinstance(pattern[0], ast.Expr)
            and _is_wildcard(pattern[0].value)
        )
    return isinstance(pattern, ast.Constant) and pattern.value is Ellipsis


def _matches(pattern: object, node: object) -> bool:
    if _is_wildcard(pattern):
        return True
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, list) and isinstance(node, list):
        return len(pattern) == len(node) and all(map(_matches, pattern, node))
    if not isinstance(pattern, ast.AST):
        return pattern == node
    return all(
        _matches(value, getattr(node, field, None))
        for field, value in ast.iter_fields(pattern)
        if field not in _SPELLING and not (field in _BLOCKS and value == [])
    )
