"""Writes stages as a series of patches for `git am`, `git apply` and `patch -p1`."""

import difflib
import io
import textwrap
from collections.abc import Iterable, Iterator

from .stages import Stage

# The first line is how git recognises its own format. No date, so that the bytes never change.
_HEADER = """\
From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: megatron-ckpt-fix <patches@megatron-ckpt-fix.invalid>
Subject: [PATCH] Fix {name}

{body}
---
"""


def format_series(stages: Iterable[Stage]) -> dict[str, str]:
    """The text of each file, by name."""
    needed = (stage for stage in stages if stage.files)
    files = {f"{n:04}-{stage.fix.name}.patch": _patch(stage) for n, stage in enumerate(needed, 1)}
    return files | {"series": "".join(f"{name}\n" for name in files)}


def _patch(stage: Stage) -> str:
    fix = stage.fix
    paragraphs = (
        f"Symptom: {fix.symptom}",
        f"Cause: {fix.cause}",
        f"Upstream: {fix.upstream}",
        "Drop when: `megatron-ckpt-fix patch --check` on the unpatched tree reports "
        f"{fix.name} as fixed-upstream.",
    )
    body = "\n\n".join(
        textwrap.fill(text, 72, break_long_words=False, break_on_hyphens=False)
        for text in paragraphs
    )
    diffs = (line for path, texts in stage.files.items() for line in _diff(path, *texts))
    return _HEADER.format(name=fix.name, body=body) + "".join(diffs)


def _diff(path: str, before: str | None, after: str) -> Iterator[str]:
    yield f"diff --git a/{path} b/{path}\n"
    if before is None:
        yield "new file mode 100644\n"
    old = "/dev/null" if before is None else f"a/{path}"
    for line in difflib.unified_diff(_lines(before or ""), _lines(after), old, f"b/{path}"):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="\n").readlines()
