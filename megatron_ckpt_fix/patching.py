"""Gives the fixes to a Megatron tree on disk. Imports neither torch nor Megatron."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ._patched_trees import HOMES, RETIRED_HELPERS
from ._version import VERSION
from .engine import transaction, undo
from .engine.fix import VENDORED, State
from .engine.folder import Folder, TreeError, encode
from .engine.plan import plan
from .engine.series import format_series
from .engine.stages import Stage, apply_fixes, retired_imports_of
from .engine.vendor import Helpers
from .fixes import FIXES, TIERS
from .fixes._too_old import TOO_OLD
from .runtime import kinds
from .runtime.errors import CheckpointFixError
from .runtime.log import warn

_NOTICE = f"""\
# SPDX-License-Identifier: Apache-2.0
# Part of megatron-ckpt-fix {VERSION}. Do not edit: `megatron-ckpt-fix patch` replaces this file.
"""
_HELPERS = Helpers(
    origin=Path(__file__).with_name("runtime"),
    package=f"{HOMES[0]}.{VENDORED}",
    apart=HOMES[1:],
    notice=_NOTICE,
    retired=RETIRED_HELPERS,
)
# 101 and up for the first tier, 201 and up for the second.
_PATCH_NUMBERS = {
    fix.name: 100 * tier + position
    for tier, fixes in enumerate(TIERS.values(), 1)
    for position, fix in enumerate(fixes, 1)
}
_PACKAGES = ("megatron.core", "megatron.training", *_HELPERS.apart)
_BASES = (".", "src", "3rdparty/Megatron-LM")  # The last two are in a Megatron-Bridge checkout.


class Row(NamedTuple):
    fix: str
    state: str
    detail: str = ""


def find_tree(tree: Path) -> Folder:
    """Takes a checkout, a site-packages folder, or the `megatron` package or a part of it."""
    if not tree.is_dir():
        raise CheckpointFixError(f"{tree} is not a folder")
    named = Path(os.path.abspath(tree))
    enclosing = [each.parent for each in (named, named.parent) if each.name == "megatron"]
    for root in (named, *enclosing):
        bases = {
            package: base
            for base in reversed(_BASES)
            for package in _PACKAGES
            if root.joinpath(base, *package.split("."), "__init__.py").is_file()
        }
        if bases:
            return Folder(root.resolve(), bases)
    raise CheckpointFixError(
        f"{tree} holds no Megatron: give the folder that has megatron/core in it"
    )


def check(folder: Folder, names: Collection[str]) -> list[Row]:
    with _opened(folder, finish=False):
        outdated = _outdated(_recorded(folder), folder)
        return _rows(_stages(folder, names), "missing", outdated)


def write_series(
    folder: Folder, names: Collection[str], output: Path, skip_unrecognised: bool = False
) -> list[Row]:
    with _opened(folder, finish=False):
        if outdated := _outdated(_recorded(folder), folder):
            raise TreeError(
                f"an earlier megatron-ckpt-fix wrote {min(outdated)} into this tree. Upgrade it "
                "first, by running `patch` without --output"
            )
        upgraded = _sharing_old_helpers(folder)
        upgrade, others = _stages(folder, upgraded), _stages(folder, set(names) - upgraded)
        stages = sorted([*upgrade, *others], key=lambda stage: _PATCH_NUMBERS[stage.fix.name])
        _accept(folder, stages, skip_unrecognised)
    files = format_series(others, _PATCH_NUMBERS, upgrade)
    existing = output / "series"
    if existing.exists() and existing.read_bytes() != encode(files["series"]):
        raise CheckpointFixError(
            f"{output} holds another series: remove it, or choose a new folder"
        )
    output.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (output / name).write_bytes(encode(text))
    return _rows(stages, "written")


def patch(folder: Folder, names: Collection[str], skip_unrecognised: bool = False) -> list[Row]:
    """Also upgrades whatever an earlier release of ours has put into the tree."""
    with _opened(folder, finish=True):
        upgraded, entries = _sharing_old_helpers(folder), _recorded(folder)
        outdated = _outdated(entries, folder)
        if outdated:  # All are written anew, since their lines and imports interleave.
            upgraded |= {entry.fix for entry in entries if entry.hunks}
            entries = undo.take_back_edits(entries, folder)
        stages = _stages(folder, {*names, *upgraded})
        _accept(folder, stages, skip_unrecognised)
        if outdated or any(stage.files for stage in stages):
            _commit(folder, entries + [undo.Entry.of(stage) for stage in stages], [])
    return _rows(stages, "patched", outdated)


def reverse(folder: Folder, names: Collection[str]) -> list[Row]:
    """Takes every recorded fix back, and applies again those that were not named."""
    with _opened(folder, finish=True):
        entries = undo.read_record(folder)
        recorded = dict.fromkeys(e.fix for e in entries if undo.still_there(e, folder).hunks)
        undo.take_back(entries, folder)
        left = [fix.name for fix in FIXES if fix.name in names and plan(fix, folder).present]
        reformatted = {entry.fix for entry in entries if entry.hunks} - recorded.keys()
        if left and (reformatted.intersection(left) or recorded.keys().isdisjoint(names)):
            raise TreeError(
                f"{left[0]} is in the tree, but not as this command wrote it. If it came from a "
                "patch file, undo it with `git revert`, `git apply -R` or `patch -R -p1`"
            )
        staying = recorded.keys() - set(names)
        kept = _stages(folder, staying | _sharing_old_helpers(folder)) if staying else []
        _accept(folder, kept)
        _commit(folder, [undo.Entry.of(stage) for stage in kept], entries)
    # For a fix from a patch file, the record holds at most the imports that an upgrade has moved.
    edited = {entry.fix for entry in entries if any(hunk.function for hunk in entry.hunks)}
    undone = [name for name in recorded if name in names and name in edited]
    rows = [Row(name, "reversed") for name in undone]
    return rows + [Row(name, State.IN_SOURCE.value) for name in left if name not in undone]


@contextlib.contextmanager
def _opened(folder: Folder, finish: bool) -> Iterator[None]:
    try:
        with transaction.locked(folder.root):
            if finish:
                transaction.finish(folder.root)
            elif (folder.root / transaction.JOURNAL).exists():
                raise TreeError("an earlier run was cut short: run `patch` on it to finish")
            yield
    except TreeError as error:
        raise CheckpointFixError(f"{folder.root}: {error}") from None


def _stages(folder: Folder, names: Collection[str]) -> list[Stage]:
    return apply_fixes([fix for fix in FIXES if fix.name in names], folder, _HELPERS, TOO_OLD)


def _recorded(folder: Folder) -> list[undo.Entry]:
    return [undo.still_there(entry, folder) for entry in undo.read_record(folder)]


def _outdated(entries: list[undo.Entry], folder: Folder) -> set[str]:
    """The fixes whose lines an earlier release of ours wrote differently."""
    recorded = {entry.fix for entry in entries}

    def stages_for(bare: Folder) -> list[Stage]:
        return _stages(bare, recorded | _sharing_old_helpers(bare))

    return undo.outdated_fixes(entries, folder, stages_for) if entries else set()


def _sharing_old_helpers(folder: Folder) -> set[str]:
    """The helpers import each other, so those of two releases must never be mixed."""
    if not _HELPERS.are_outdated(folder):
        return set()
    sources = {module: folder.source(module) for fix in FIXES for module in fix.modules}
    return {
        fix.name
        for fix in FIXES
        if any(change.uses for change in plan(fix, folder).present)
        or retired_imports_of(fix, sources, _HELPERS)
    }


def _accept(folder: Folder, stages: list[Stage], skip_unrecognised: bool = False) -> None:
    unknown = [stage for stage in stages if stage.state is State.UNRECOGNISED]
    if any(stage.reason == TOO_OLD.reason for stage in unknown):
        raise TreeError(f"{TOO_OLD.reason}. Nothing was changed")
    if unknown and not skip_unrecognised:
        reasons = "; ".join(f"{each.fix.name} is unrecognised: {each.reason}" for each in unknown)
        raise TreeError(
            f"{reasons}. Nothing was changed. To apply the other fixes, add --skip-unrecognised"
        )
    safe = State.IN_SOURCE, State.FIXED_UPSTREAM
    for stage in (stage for stage in stages if stage not in unknown):
        for needed in (fix for fix in FIXES if fix.name in stage.fix.relies_on):
            if stage.state is not State.FIXED_UPSTREAM and plan(needed, folder).state not in safe:
                is_idle = needed.name in stage.fix.needs
                effect = "has no effect" if is_idle else "turns a crash into silent drift"
                warn(f"without {needed.name}, {stage.fix.name} {effect}", kinds.FIXES)


def _commit(folder: Folder, entries: list[undo.Entry], undone: list[undo.Entry]) -> None:
    undo.write_record(folder, entries)
    changes = folder.changes()
    for path in changes:
        if obstacle := transaction.unwritable(folder.root, path):
            users = [
                e.fix for e in entries + undone if path in (*e.helpers, *(h.path for h in e.hunks))
            ]
            raise TreeError(
                f"{obstacle} is read-only, and {', '.join(dict.fromkeys(users)) or 'the record'} "
                "must change it. Nothing was changed"
            )
    transaction.commit(folder.root, changes)


def _rows(stages: list[Stage], pending: str, outdated: Collection[str] = ()) -> list[Row]:
    return [
        Row(stage.fix.name, pending, ", ".join(stage.files))
        if (stage.files or stage.fix.name in outdated) and stage.state is not State.UNRECOGNISED
        else Row(stage.fix.name, stage.state.value, stage.reason)
        for stage in stages
    ]
