"""Judges a fix against a tree's source: is it needed, and which lines change?"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from .fix import Change, Edit, Fix, Marker, State
from .rewrite import Source, Splice


class Tree(Protocol):
    def has_package(self, package: str) -> bool: ...

    def has_module(self, module: str) -> bool: ...

    def source(self, module: str) -> Source | None: ...


class Step(NamedTuple):
    """A change that the tree needs, located."""

    change: Change
    span: range  # The lines of the function that it alters.
    splice: Splice


class Plan(NamedTuple):
    state: State  # PENDING if there are steps to take.
    steps: tuple[Step, ...] = ()
    present: tuple[Change, ...] = ()  # Changes that the source carries already.
    reason: str = ""


def plan(fix: Fix, tree: Tree) -> Plan:
    """One edit that fits nowhere makes the whole fix unrecognised."""
    steps: list[Step] = []
    present: list[Change] = []
    for edit in fix.edits:
        if not tree.has_package(edit.changes[0].place.package):
            continue
        if any(_shows(tree, marker) for marker in edit.unless if not marker.absent):
            continue
        carried = (c for c in edit.changes if _shows(tree, Marker(c.place, c.code, c.inside)))
        if done := next(carried, None):
            present.append(done)
        elif any(_shows(tree, marker) for marker in edit.unless if marker.absent):
            continue  # Only now, since our own change may have taken those statements away.
        elif located := _locate(edit, tree.source):
            steps += located
        else:
            return Plan(State.UNRECOGNISED, reason=_why_not(edit, tree))
    state = State.PENDING if steps else State.IN_SOURCE if present else State.FIXED_UPSTREAM
    return Plan(state, tuple(steps), tuple(present))


def _shows(tree: Tree, marker: Marker) -> bool:
    source = tree.source(marker.place.module)
    if source is None:
        return marker == Marker.lacks(marker.place) and not tree.has_module(marker.place.module)
    return bool(source.find(marker.place.function, marker.pattern, marker.inside)) != marker.absent


def _locate(edit: Edit, source_of: Callable[[str], Source | None]) -> list[Step]:
    for change in edit.changes:
        source = source_of(change.place.module)
        span = source and source.span(change.place.function)
        if source and span and (splices := source.splices_for(change)):
            return [Step(change, span, splice) for splice in splices]
    return []


def unparsable(modules: Iterable[str], tree: Tree) -> Plan | None:
    """A plan reads single functions, so it would miss a broken line elsewhere in a file."""
    for module in sorted(modules):
        if (source := tree.source(module)) and (error := source.syntax_error()):
            return Plan(State.UNRECOGNISED, reason=f"{_file(module)} does not parse: {error}")
    return None


def _why_not(edit: Edit, tree: Tree) -> str:
    for change in edit.changes:
        source = tree.source(change.place.module)
        if source and source.span(change.place.function):
            anchor = change.anchor.strip().splitlines()[0]
            where = f"{change.place.function} in {_file(change.place.module)}"
            return f"{where} does not hold `{anchor}` exactly once, on lines of its own"
    module, function = edit.changes[0].place
    if tree.source(module):
        return f"{_file(module)} does not define {function} exactly once"
    return f"the source file {_file(module)} cannot be found"


def _file(module: str) -> str:
    return f"{module.replace('.', '/')}.py"
