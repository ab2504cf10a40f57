"""Parses one function out of a large module, which is far cheaper than parsing all of it.

`patch --reverse` looks at a file anew after each fix, and takes four times as long without this.
"""

import ast
import re

from .match import Function, find_function

_TOP_LEVEL = re.compile(r"(?:class|def|async def) (\w+)")
_NO_STATEMENT = ("", "#", ")")


def parse_function(lines: list[str], name: str) -> Function | None:
    """The function, at its own line numbers. None if the layout leaves any doubt."""
    owner, _, function = name.rpartition(".")
    header = f"def {function}("
    found = [(n, line.partition(header)[0]) for n, line in enumerate(lines) if header in line]
    found = [(n, indent) for n, indent in found if (indent.isspace() if owner else not indent)]
    if owner:
        found = [(n, indent) for n, indent in found if _is_method(lines, n, indent, owner)]
    if len(found) != 1:
        return None
    ((start, indent),) = found
    stop = start + 1
    while stop < len(lines) and not _ends_block(lines[stop], indent):
        stop += 1
    while start and lines[start - 1].startswith(f"{indent}@"):
        start -= 1
    if start and lines[start - 1].strip() and not lines[start - 1].lstrip().startswith("#"):
        return None  # Perhaps a decorator of several lines.
    above = "\n" * (start - 1) + f"class {owner}:\n" if owner else "\n" * start
    try:
        return find_function(ast.parse(above + "".join(lines[start:stop])), name)
    except (SyntaxError, ValueError):  # The cut fell within a string or brackets.
        return None


def _is_method(lines: list[str], number: int, indent: str, owner: str) -> bool:
    for line in [line for line in lines[:number] if not line.startswith(indent)][::-1]:
        if top := _TOP_LEVEL.match(line):
            return top[1] == owner and line.startswith("class")
        depth = len(line) - len(line.lstrip())
        if 0 < depth < len(indent) and line.lstrip()[:1] not in _NO_STATEMENT:
            return False
    return False


def _ends_block(line: str, indent: str) -> bool:
    text = line.lstrip()
    return text[:1] not in _NO_STATEMENT and len(line) - len(text) <= len(indent)
