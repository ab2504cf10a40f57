"""Writes stages as a series of patches for `git am`, `git apply` and `patch -p1`."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from .diffs import FileHistory
from .stages import Files, Stage

# The first line is how git recognises its own format. No date, so that the bytes never change.
_HEADER = """\
From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: megatron-ckpt-fix <patches@megatron-ckpt-fix.invalid>
Subject: [PATCH] {title}

{body}
---
"""
_UPGRADE = "100-upgrade-helpers.patch"
_UPGRADE_HEADER = _HEADER.format(
    title="Upgrade the helpers of megatron-ckpt-fix",
    body="This tree carries the helpers of an earlier release. They import each\n"
    "other, so all are replaced at once, along with the imports of them.",
)


def format_series(
    stages: Iterable[Stage], numbers: Mapping[str, int], upgrade: Sequence[Stage] = ()
) -> dict[str, str]:
    """The text of each file, by name. The `upgrade` comes first, as one patch."""
    patches = {f"{numbers[s.fix.name]}-{s.fix.name}.patch": s for s in stages if s.files}
    patch_of = {stage.fix.name: name for name, stage in patches.items()}
    writer, files = _Writer(), {}
    if combined := _combined(upgrade):
        files[_UPGRADE] = _UPGRADE_HEADER + writer.diff(_UPGRADE, combined, set())[0]
    for name, stage in patches.items():
        diff, needs = writer.diff(name, stage.files, stage.helpers)
        needs |= {patch_of[fix] for fix in stage.fix.relies_on if fix in patch_of}
        files[name] = _header(stage, needs | (files.keys() & {_UPGRADE})) + diff
    return files | {"series": "".join(f"{name}\n" for name in files)}


class _Writer:
    def __init__(self) -> None:
        self._histories: dict[str, FileHistory] = {}
        self._brought_by: dict[str, str] = {}  # The patch that wrote each helper file.

    def diff(self, patch: str, files: Files, helpers: set[str]) -> tuple[str, set[str]]:
        """The patch's diff, and the earlier patches that it builds on."""
        needs = {self._brought_by[path] for path in helpers & self._brought_by.keys()}
        self._brought_by |= dict.fromkeys(helpers & files.keys(), patch)
        diff = ""
        for path, (before, after) in files.items():
            history = self._histories.setdefault(path, FileHistory(path, before))
            text, quoted = history.diff(patch, after, needs)
            diff += text
            needs |= quoted
        return diff, needs


def _combined(stages: Sequence[Stage]) -> Files:
    files: Files = {}
    for stage in stages:
        for path, (before, after) in stage.files.items():
            files[path] = files[path][0] if path in files else before, after
    return files


def _header(stage: Stage, needs: set[str]) -> str:
    fix = stage.fix
    shown_by = f"`megatron-ckpt-fix selftest {fix.shown_by}`"
    if fix.shown_by.startswith("test_"):
        shown_by = f"{fix.shown_by}, which `make fix NAME={fix.name}` runs in our repository"
    paragraphs = (
        f"Fix: {fix.name}",
        f"Symptom: {fix.symptom}",
        f"Cause: {fix.cause}",
        f"Changes: {_changes(stage)}",
        f"Shown by: {shown_by}.",
        f"Upstream: {fix.upstream}",
        *(f"Report: {address}" for address in fix.reports),
        f"Needs: {', '.join(sorted(needs)) or 'no other patch'}",
        "Drop when: `megatron-ckpt-fix patch --check` on the unpatched tree reports "
        f"{fix.name} as fixed-upstream.",
    )
    body = "\n\n".join(
        textwrap.fill(text, 72, break_long_words=False, break_on_hyphens=False)
        for text in paragraphs
    )
    return _HEADER.format(title=fix.title, body=body)


def _changes(stage: Stage) -> str:
    functions = dict.fromkeys(f"`{hunk.function}`" for hunk in stage.hunks if hunk.function)
    edits = f"It edits {', '.join(functions)}." if functions else "It restores the fix's helpers."
    added = [after for before, after in stage.files.values() if before is None and after]
    lines = sum(text.count("\n") for text in added)
    return f"{edits} It adds {lines:,} lines of helpers." if added else edits
