"""Source delivery: takes a tree through the fixes one by one, in memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .fix import Fix, State, TooOld
from .folder import Folder
from .plan import Plan, plan_all, unparsable
from .rewrite import Source, Splice, rewrite
from .vendor import Helpers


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
    files: dict[str, tuple[str | None, str]]  # Each file before and after.
    hunks: list[Hunk]


def apply_fixes(
    fixes: Sequence[Fix], folder: Folder, helpers: Helpers, too_old: TooOld | None = None
) -> list[Stage]:
    """Every splice is found in the tree as it was, just as the live delivery finds it."""
    relevant = [
        fix
        for fix in fixes
        if any(folder.has_package(e.changes[0].place.package) for e in fix.edits)
    ]
    plans = plan_all(relevant, folder, too_old)
    broken = {fix.name: unparsable(fix.modules, folder) for fix in relevant}
    sources = {m: s for fix in relevant for m in fix.modules if (s := folder.source(m))}
    taken: dict[str, list[Splice]] = defaultdict(list)
    stages = []
    for fix in relevant:
        # An unrecognised fix has no steps, but the lines that it has in the tree need our helpers.
        found = broken[fix.name] or plans[fix.name]
        texts, hunks = {}, []
        for module, function, splice in _splices(found, sources, helpers):
            if splice not in taken[module]:
                taken[module].append(splice)
                path, source = folder.path_of(module), sources[module]
                texts[path] = rewrite(source.text, taken[module])
                removed = "".join(source.lines[splice.start : splice.stop])
                hunks.append(Hunk(path, function, removed, "".join(splice.lines)))
        for module, use in _uses(found):
            texts |= helpers.for_module(module).lacking([use.split(".")[0]], folder)
        files = {path: (folder.read(path), text) for path, text in sorted(texts.items())}
        for path, text in texts.items():
            folder.write(path, text)
        state = State.PENDING if files and found.state is State.IN_SOURCE else found.state
        stages.append(Stage(fix, state, found.reason, files, hunks))
    return stages


def _uses(found: Plan) -> list[tuple[str, str]]:
    changes = [*found.present, *(step.change for step in found.steps)]
    return [(change.place.module, use) for change in changes for use in change.uses]


def _splices(
    found: Plan, sources: dict[str, Source], helpers: Helpers
) -> list[tuple[str, str, Splice]]:
    splices = [(*step.change.place, step.splice) for step in found.steps]
    for module, use in _uses(found):
        home, name = use.split(".")
        package = helpers.for_module(module).package
        if splice := sources[module].splice_for_import(f"{package}.{home}", name):
            splices.append((module, "", splice))
    return splices
