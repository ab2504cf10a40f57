"""Source delivery: takes a tree through the fixes one by one, in memory."""

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .fix import Fix, State, TooOld
from .folder import Folder, TreeError
from .plan import Plan, plan_all, unparsable
from .rewrite import Source, Splice, rewrite
from .vendor import Helpers

Files = dict[str, tuple[str | None, str | None]]  # Each file before and after. None is absent.


class Hunk(NamedTuple):
    """Enough to find a change again and take it back, whatever else has been edited since."""

    path: str
    function: str  # Empty for an import.
    removed: str
    added: str


class Stage(NamedTuple):
    """What one fix does to the tree, after the fixes before it."""

    fix: Fix
    state: State  # PENDING if the tree lacks it.
    reason: str
    files: Files
    hunks: list[Hunk]
    helpers: set[str]  # The paths of all helper files that it needs, whichever fix brought them.


class _Import(NamedTuple):
    """A module of the tree needs the helper `name`, from the helper module `home`."""

    module: str
    name: str
    home: str


def apply_fixes(
    fixes: Sequence[Fix], folder: Folder, helpers: Helpers, too_old: TooOld | None = None
) -> list[Stage]:
    """Every splice is found in the tree as it was, just as the live delivery finds it."""
    relevant = [fix for fix in fixes if any(map(folder.has_package, fix.packages))]
    plans = plan_all(relevant, folder, too_old)
    broken = {fix.name: unparsable(fix.modules, folder) for fix in relevant}
    sources = {m: source for fix in relevant for m in fix.modules if (source := folder.source(m))}
    homes = {name: home for fix in fixes for name, home in fix.helpers.items()}
    taken: dict[str, list[Splice]] = defaultdict(list)
    stages = []
    for fix in relevant:
        # An unrecognised fix has no steps, but the lines that it has in the tree need our helpers.
        found = broken[fix.name] or plans[fix.name]
        imports = _imports(found) + retired_imports_of(fix, sources, helpers)
        splices = [(*step.change.place, step.splice) for step in found.steps]
        for each in imports:
            own = helpers.for_module(each.module)
            if splice := _importing(each, sources[each.module], own, homes):
                splices.append((each.module, "", splice))
        texts: dict[str, str | None] = {}
        hunks = []
        for module, function, splice in splices:
            if splice not in taken[module]:
                taken[module].append(splice)
                path, source = folder.path_of(module), sources[module]
                texts[path] = rewrite(source.text, taken[module])
                removed = "".join(source.lines[splice.start : splice.stop])
                hunks.append(Hunk(path, function, removed, "".join(splice.lines)))
        needed: set[str] = set()
        for module, home in sorted({(each.module, each.home) for each in imports}):
            own = helpers.for_module(module)
            helper_files = own.needed_by(home, folder)
            needed.update(helper_files)
            texts |= own.changes_for(helper_files, folder)
        files = {path: (folder.read(path), texts[path]) for path in sorted(texts)}
        for path, text in texts.items():
            folder.write(path, text)
        state = State.PENDING if files and found.state is State.IN_SOURCE else found.state
        stages.append(Stage(fix, state, found.reason, files, hunks, needed))
    return stages


def retired_imports_of(
    fix: Fix, sources: Mapping[str, Source | None], helpers: Helpers
) -> list[_Import]:
    """These must move even where the lines that call them have been edited since."""
    return [
        _Import(module, alias.name, fix.helpers[alias.name])
        for module in sorted(fix.modules)
        if (source := sources.get(module))
        for statement in helpers.for_module(module).retired_imports(source)
        for alias in statement.names
        if alias.name in fix.helpers
    ]


def _imports(found: Plan) -> list[_Import]:
    changes = [*found.present, *(step.change for step in found.steps)]
    return [
        _Import(c.place.module, name, home) for c in changes for name, home in c.helpers.items()
    ]


def _importing(
    wanted: _Import, source: Source, helpers: Helpers, homes: dict[str, str]
) -> Splice | None:
    """Adds the import, or rewrites the one that takes the name from a retired module."""
    for statement in helpers.retired_imports(source):
        names = [alias.name for alias in statement.names]
        if wanted.name not in names:
            continue
        if unknown := set(names) - homes.keys():
            raise TreeError(
                f"{wanted.module} imports {min(unknown)} from {statement.module}, which this "
                "release of megatron-ckpt-fix no longer has. Remove that import first"
            )
        lines = [
            f"from {helpers.package}.{homes[alias.name]} import {ast.unparse(alias)}"
            for alias in statement.names
        ]
        return source.splice_of(statement.lineno - 1, statement.end_lineno or 0, lines)
    return source.splice_for_import(f"{helpers.package}.{wanted.home}", wanted.name)
