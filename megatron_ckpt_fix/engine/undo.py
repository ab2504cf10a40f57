"""The record that `patch` leaves in a tree, and taking its changes back."""

import hashlib
import json
import textwrap
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..runtime.errors import require_version
from .folder import Folder, TreeError, encode
from .rewrite import Splice, newline_of, rewrite, split_lines
from .stages import Hunk, Stage

RECORD = ".megatron-ckpt-fix.json"
_VERSION = 1


class Helper(NamedTuple):
    before: str | None  # None if the file is new.
    digest: str  # Of what was written, or of no text if the file was removed.


class Entry(NamedTuple):
    fix: str
    hunks: list[Hunk]
    helpers: dict[str, Helper]

    @classmethod
    def of(cls, stage: Stage) -> "Entry":
        edited = {hunk.path for hunk in stage.hunks}
        helpers = {
            p: Helper(old, _digest(new or ""))
            for p, (old, new) in stage.files.items()
            if p not in edited
        }
        return cls(stage.fix.name, stage.hunks, helpers)


def read_record(folder: Folder) -> list[Entry]:
    text = folder.read(RECORD)
    if text is None:
        return []
    try:
        record = json.loads(text)
        require_version(record["version"], _VERSION, folder.root / RECORD, TreeError)
        return [
            Entry(
                entry["fix"],
                [Hunk(**hunk) for hunk in entry["hunks"]],
                {path: Helper(**helper) for path, helper in entry["helpers"].items()},
            )
            for entry in record["entries"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TreeError(
            f"{folder.root / RECORD} is damaged ({error!r}): restore or remove it"
        ) from None


def write_record(folder: Folder, entries: Iterable[Entry]) -> None:
    listed = [
        {
            "fix": fix,
            "hunks": [hunk._asdict() for hunk in hunks],
            "helpers": {path: helper._asdict() for path, helper in helpers.items()},
        }
        for fix, hunks, helpers in entries
        if hunks or helpers
    ]
    text = json.dumps({"version": _VERSION, "entries": listed}, indent=1) + "\n"
    folder.write(RECORD, text if listed else None)


def take_back(entries: list[Entry], folder: Folder) -> None:
    """The last first, since it may have put lines between those of an earlier one."""
    for entry in reversed(entries):
        splices: dict[str, list[Splice]] = {}
        for hunk in entry.hunks if still_there(entry, folder).hunks else ():
            found = _find(hunk, folder)
            if len(found) != entry.hunks.count(hunk):
                raise TreeError(
                    f"the lines of {entry.fix} in {hunk.path} have been edited since: "
                    f"put them back as {RECORD} shows them"
                )
            newline = newline_of(folder.read(hunk.path) or "")
            old = tuple(line + newline for line in _bare(hunk.removed))
            splices.setdefault(hunk.path, []).extend(Splice(at.start, at.stop, old) for at in found)
        for path, each in splices.items():
            folder.write(path, rewrite(folder.read(path) or "", each))
        for path, (before, digest) in entry.helpers.items():
            now = folder.read(path)
            if now not in (None, before) and _digest(now or "") != digest:
                raise TreeError(f"{path} has been edited since: move it out of the tree first")
            folder.write(path, before)


def take_back_edits(entries: list[Entry], folder: Folder) -> list[Entry]:
    """Leaves the helper files, and returns the entries that record those."""
    take_back([entry._replace(helpers={}) for entry in entries], folder)
    return [entry._replace(hunks=[]) for entry in entries]


def outdated_fixes(
    entries: list[Entry], folder: Folder, stages_for: Callable[[Folder], list[Stage]]
) -> set[str]:
    """Those with recorded lines that this release would not write into the tree."""
    bare = folder.copy()
    try:
        take_back_edits(entries, bare)
    except TreeError:  # Someone has edited our lines, so the fixes are judged as they stand.
        return set()
    current = {_edit_of(hunk) for stage in stages_for(bare) for hunk in stage.hunks}
    return {entry.fix for entry in entries if not current >= set(map(_edit_of, entry.hunks))}


def _edit_of(hunk: Hunk) -> tuple[str, ...]:
    """Without its indentation, which depends on the order in which the fixes came."""
    return hunk.path, hunk.function, textwrap.dedent("\n".join(_bare(hunk.added)))


def still_there(entry: Entry, folder: Folder) -> Entry:
    """Without the hunks that a reinstall or a checkout has taken back."""
    return entry._replace(
        hunks=[hunk for hunk in entry.hunks if _find(hunk, folder) or not _is_back(hunk, folder)]
    )


def _is_back(hunk: Hunk, folder: Folder) -> bool:
    return not hunk.removed or bool(_find(hunk._replace(added=hunk.removed), folder))


def _digest(text: str) -> str:
    return hashlib.sha256(encode("\n".join(_bare(text)))).hexdigest()


def _find(hunk: Hunk, folder: Folder) -> list[range]:
    source = folder.source_at(hunk.path)
    if source is None:
        return []
    scope = source.span(hunk.function) if hunk.function else range(len(source.lines))
    wanted, lines = _bare(hunk.added), _bare(source.text)
    return [range(n, n + len(wanted)) for n in scope or () if lines[n : n + len(wanted)] == wanted]


def _bare(text: str) -> list[str]:
    """Lines without their ends, which git may have converted in the meantime."""
    return [line.rstrip("\r\n") for line in split_lines(text)]
