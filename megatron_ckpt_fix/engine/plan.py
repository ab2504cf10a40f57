"""Judges a fix against a tree's source: is it needed, and which lines change?"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from . import fit, names
from .fix import Change, Edit, Fix, Marker, Place, Replace, State, TooOld
from .rewrite import Source, Splice


class Tree(Protocol):
    def has_package(self, package: str) -> bool: ...

    def has_module(self, module: str) -> bool: ...

    def source(self, module: str) -> Source | None: ...


class LocatedChange(NamedTuple):
    """A change that the tree needs, located."""

    change: Change
    span: range  # The lines of the function that it alters.
    splice: Splice


class Plan(NamedTuple):
    state: State  # PENDING if there are steps to take.
    steps: tuple[LocatedChange, ...] = ()
    present: tuple[Change, ...] = ()  # Changes that the source carries already.
    reason: str = ""


class _Misfit(Exception):
    """Says why an edit fits nowhere."""


def plan_all(fixes: Sequence[Fix], tree: Tree, too_old: TooOld | None = None) -> dict[str, Plan]:
    """A fix is unrecognised too if the whole tree is, or if a fix that it needs is."""
    plans = _refusals(fixes, tree, too_old) if too_old else {}
    plans = {fix.name: plans.get(fix.name) or plan(fix, tree) for fix in fixes}
    for fix in fixes:
        for needed in plans.keys() & fix.relies_on:
            if plans[fix.name].steps and plans[needed].state is State.UNRECOGNISED:
                reason = f"it needs {needed}, which is unrecognised"
                plans[fix.name] = Plan(State.UNRECOGNISED, (), plans[fix.name].present, reason)
    return plans


def plan(fix: Fix, tree: Tree) -> Plan:
    """One edit that fits nowhere makes the whole fix unrecognised."""
    steps: list[LocatedChange] = []
    present: list[Change] = []
    problems = []
    for edit in fix.edits:
        if not tree.has_package(edit.changes[0].place.package):
            continue
        if any(_shows(tree, marker) for marker in edit.unless if not marker.absent):
            continue
        earlier = [*present, *(step.change for step in steps)]
        try:
            if carried := _carried(edit, tree):
                found = {change: _carried_problem(change, tree, earlier) for change in carried}
                present.append(min(carried, key=lambda change: bool(found[change])))
                if all(found.values()):
                    raise _Misfit(found[carried[0]])
            # Only now, since our own change may have taken the feature's statements away.
            elif not _lacks_feature(edit, fix, tree):
                steps += _locate(edit, tree, earlier)
        except _Misfit as misfit:
            problems.append(str(misfit))
    if problems:
        return Plan(State.UNRECOGNISED, (), tuple(present), problems[0])
    state = State.PENDING if steps else State.IN_SOURCE if present else State.FIXED_UPSTREAM
    return Plan(state, tuple(steps), tuple(present))


def unparsable(modules: Iterable[str], tree: Tree) -> Plan | None:
    """A plan reads single functions, so it would miss a broken line elsewhere in a file."""
    for module in sorted(modules):
        if (source := tree.source(module)) and (error := source.syntax_error()):
            return Plan(State.UNRECOGNISED, reason=f"{_file(module)} does not parse: {error}")
    return None


def _refusals(fixes: Sequence[Fix], tree: Tree, too_old: TooOld) -> dict[str, Plan]:
    package = too_old.signs[0].place.package
    if not (tree.has_package(package) and all(_shows(tree, sign) for sign in too_old.signs)):
        return {}
    namespace = package.partition(".")[0]
    affected = (fix for fix in fixes if any(m.startswith(f"{namespace}.") for m in fix.modules))
    return {fix.name: Plan(State.UNRECOGNISED, reason=too_old.reason) for fix in affected}


def _shows(tree: Tree, marker: Marker) -> bool:
    source = tree.source(marker.place.module)
    if marker == Marker.never_mentions(marker.place.module, marker.pattern):
        return source is not None and marker.pattern not in source.text
    function = source and source.function(marker.place.function)
    if marker == Marker.lacks(marker.place):
        return not function if source else not tree.has_module(marker.place.module)
    if source is None:
        return False
    if marker.absent and not function:  # Perhaps it was renamed.
        return not source.holders(marker.pattern)
    return bool(source.find(marker.place.function, marker.pattern, marker.inside)) != marker.absent


def _lacks_feature(edit: Edit, fix: Fix, tree: Tree) -> bool:
    """Not so if the function is gone, but the faulty statement lives on in another."""
    shown = [marker for marker in edit.unless if marker.absent and _shows(tree, marker)]
    for change in edit.changes:
        source = tree.source(change.place.module)
        if source and shown == [Marker.lacks(change.place)]:
            known = {other.place.function for each in fix.edits for other in each.changes}
            if holders := source.holders(change.anchor, change.given) - known:
                raise _Misfit(f"{_where(change.place)} seems to be called {min(holders)} now")
    return bool(shown)


def _carried(edit: Edit, tree: Tree) -> list[Change]:
    """Several, if they differ only in where they fit."""
    return [
        change
        for change in (*edit.changes, *edit.former)
        if (source := tree.source(change.place.module))
        and source.find(change.place.function, change.code, change.inside)
    ]


def _carried_problem(change: Change, tree: Tree, earlier: list[Change]) -> str:
    """An earlier release may have put it where it does not fit. Our lines are no evidence."""
    module, function = change.place
    source = tree.source(module)
    assert source
    line = source.find(function, change.code, change.inside)[0].lineno
    inserted = [c for c in earlier if c.place == change.place and not isinstance(c, Replace)]
    bare = source.without([change, *inserted])
    found = [(change.place, fit.unbound_problem(change, bare, line, earlier))]
    for passage in change.passages:
        holder = bare if passage.place.module == module else tree.source(passage.place.module)
        found.append((passage.place, fit.passage_problem(passage, holder)))
    reasons = (f"the tree carries the fix, but {_where(at)} {why}" for at, why in found if why)
    return next(reasons, "")


def _locate(edit: Edit, tree: Tree, earlier: list[Change]) -> list[LocatedChange]:
    problems: list[str] = []
    for change in edit.changes:
        source = tree.source(change.place.module)
        span = source and source.span(change.place.function)
        if source and span and (splices := source.splices_for(change)):
            found = _problems(change, source, splices, tree, earlier)
            if not found:
                return [LocatedChange(change, span, splice) for splice in splices]
            problems += found
    raise _Misfit(problems[0] if problems else _why_not_found(edit, tree))


def _problems(
    change: Change, source: Source, splices: list[Splice], tree: Tree, earlier: list[Change]
) -> list[str]:
    found = []
    for line in (splice.start + 1 for splice in splices):
        found.append((change.place, fit.clash_problem(change, source, line)))
        found.append((change.place, fit.unbound_problem(change, source, line, earlier)))
    found += [
        (passage.place, fit.passage_problem(passage, tree.source(passage.place.module)))
        for passage in change.passages
    ]
    if _is_there_in_another_form(change, source, earlier):
        found.append((change.place, "has another version of this fix"))
    return [f"{_where(place)} {problem}" for place, problem in found if problem]


def _is_there_in_another_form(change: Change, source: Source, earlier: list[Change]) -> bool:
    """The function calls the helpers already, so an insertion would run them twice."""
    explained = {name for other in earlier if other.place == change.place for name in other.helpers}
    helpers = change.helpers.keys() - explained
    function = source.function(change.place.function)
    if isinstance(change, Replace) or not (helpers and function):
        return False
    return all(name in source.text and name in names.globals_read(function) for name in helpers)


def _why_not_found(edit: Edit, tree: Tree) -> str:
    for change in edit.changes:
        source = tree.source(change.place.module)
        if source and source.span(change.place.function):
            wanted = f"`{_first_line(change.anchor)}` exactly once, on lines of its own"
            if source.splices_for(change._replace(given="")):
                wanted = f"`{_first_line(change.given)}` in the form that the fix expects"
            return f"{_where(change.place)} does not hold {wanted}"
    module, function = edit.changes[0].place
    if tree.source(module):
        return f"{_file(module)} does not define {function} exactly once"
    return f"the source file {_file(module)} cannot be found"


def _first_line(code: str) -> str:
    return code.strip().splitlines()[0]


def _where(place: Place) -> str:
    return f"{place.function} in {_file(place.module)}"


def _file(module: str) -> str:
    return f"{module.replace('.', '/')}.py"
