"""Writes stages as a series of patches for `git am`, `git apply` and `patch -p1`."""

import textwrap
from collections.abc import Iterable, Mapping

from .diffs import FileHistory
from .stages import Stage

# The first line is how git recognises its own format. No date, so that the bytes never change.
_HEADER = """\
From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: megatron-ckpt-fix <patches@megatron-ckpt-fix.invalid>
Subject: [PATCH] {title}

{body}
---
"""


def format_series(stages: Iterable[Stage], numbers: Mapping[str, int]) -> dict[str, str]:
    """The text of each file, by name. `numbers` has each fix's number."""
    histories: dict[str, FileHistory] = {}
    brought_by: dict[str, str] = {}  # The patch that wrote each helper file.
    patch_of: dict[str, str] = {}
    diffs: dict[str, tuple[Stage, str, set[str]]] = {}
    for stage in (stage for stage in stages if stage.files):
        name = patch_of[stage.fix.name] = f"{numbers[stage.fix.name]}-{stage.fix.name}.patch"
        needs = {brought_by[path] for path in stage.helpers & brought_by.keys()}
        brought_by |= dict.fromkeys(stage.helpers & stage.files.keys(), name)
        diff = ""
        for path, (before, after) in stage.files.items():
            text, quoted = histories.setdefault(path, FileHistory(path, before)).diff(name, after)
            diff += text
            needs |= quoted
        diffs[name] = stage, diff, needs
    files = {}
    for name, (stage, diff, needs) in diffs.items():
        needs |= {patch_of[fix] for fix in stage.fix.relies_on if fix in patch_of}
        files[name] = _header(stage, needs) + diff
    return files | {"series": "".join(f"{name}\n" for name in files)}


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
    edits = f"It edits {', '.join(functions)}." if functions else "It updates the fix's helpers."
    added = [after for before, after in stage.files.values() if before is None and after]
    lines = sum(text.count("\n") for text in added)
    return f"{edits} It adds {lines:,} lines of helpers." if added else edits
