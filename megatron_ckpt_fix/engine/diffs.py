"""Writes a file's successive changes as diffs that depend on each other as little as they can.

An ordinary diff quotes the three lines around a change, even where an earlier patch wrote them,
and then does not apply without that patch. These quote such lines only where they must.
"""

import difflib
import io
from collections.abc import Iterator, Set
from typing import NamedTuple

_CONTEXT = 3


class _Difference(NamedTuple):
    start: int
    stop: int
    lines: list[str]  # They take the place of the old lines from `start` to `stop`.


class _Excerpt(NamedTuple):
    """The old lines that one `@@` section quotes, and the differences within them."""

    start: int
    stop: int
    differences: list[_Difference]


class FileHistory:
    """Remembers which patch wrote each line of a file."""

    def __init__(self, path: str, text: str | None) -> None:
        self._path, self._exists, self._lines = path, text is not None, _split(text)
        self._authors = [""] * len(self._lines)

    def diff(
        self, patch: str, text: str | None, needed: Set[str] = frozenset()
    ) -> tuple[str, set[str]]:
        """The diff that gives the file this text, and the earlier patches that it needs.

        Where it has a choice, it quotes those that are `needed` anyway.
        """
        lines = _split(text)
        opcodes = difflib.SequenceMatcher(None, self._lines, lines).get_opcodes()
        differences = [_Difference(a, b, lines[c:d]) for op, a, b, c, d in opcodes if op != "equal"]
        quotable = {""}
        while True:
            excerpts = self._excerpts(differences, quotable)
            lacking = set().union(*(self._lacking(each, quotable, needed) for each in excerpts))
            if not lacking:
                break
            quotable |= lacking
        result = "".join([*self._heading(text is not None), *self._sections(excerpts)])
        for start, stop, new in reversed(differences):
            self._authors[start:stop] = [patch] * len(new)
            if not new and start < len(self._authors):  # The next line has a new neighbour.
                self._authors[start] = patch
        self._exists, self._lines = text is not None, lines
        return result, quotable - {""}

    def _excerpts(self, differences: list[_Difference], quotable: Set[str]) -> list[_Excerpt]:
        groups: list[list[_Difference]] = []
        for each in differences:
            gap = self._authors[groups[-1][-1].stop : each.start] if groups else None
            if gap is not None and len(gap) <= 2 * _CONTEXT and quotable >= set(gap):
                groups[-1].append(each)
            else:
                groups.append([each])
        return [self._excerpt(group, quotable) for group in groups]

    def _excerpt(self, group: list[_Difference], quotable: Set[str]) -> _Excerpt:
        start, stop = group[0].start, group[-1].stop
        above = _leading(self._authors[max(start - _CONTEXT, 0) : start][::-1], quotable)
        below = _leading(self._authors[stop : stop + _CONTEXT], quotable)
        if stop + below < len(self._lines):
            # With more context above than below, GNU patch applies it only at the file's end.
            above = min(above, below)
        return _Excerpt(start - above, stop + below, group)

    def _lacking(self, excerpt: _Excerpt, quotable: Set[str], needed: Set[str]) -> set[str]:
        """The patches whose lines it must quote as well, to be applied in the right place."""
        start, stop, group = excerpt
        if changed := set(self._authors[start:stop]) - quotable:
            return changed
        quoted = self._lines[start:stop]
        places = sum(self._lines[at : at + len(quoted)] == quoted for at in range(len(self._lines)))
        # With no context below, git applies it only at the file's end.
        if places == 1 and (stop > group[-1].stop or stop == len(self._lines)):
            return set()
        below = self._authors[group[-1].stop :][:_CONTEXT]
        above = self._authors[: group[0].start][::-1][:_CONTEXT]
        authors = [author for author in below + above if author not in quotable]
        return set(sorted(authors, key=lambda author: author not in needed)[:1])

    def _heading(self, stays: bool) -> Iterator[str]:
        yield f"diff --git a/{self._path} b/{self._path}\n"
        if not (self._exists and stays):
            yield f"{'new' if stays else 'deleted'} file mode 100644\n"
        yield f"--- a/{self._path}\n" if self._exists else "--- /dev/null\n"
        yield f"+++ b/{self._path}\n" if stays else "+++ /dev/null\n"

    def _sections(self, excerpts: list[_Excerpt]) -> Iterator[str]:
        growth = 0
        for start, stop, group in excerpts:
            own = sum(len(each.lines) - (each.stop - each.start) for each in group)
            old, new = _range(start, stop), _range(start + growth, stop + growth + own)
            yield f"@@ -{old} +{new} @@\n"
            growth += own
            for each in group:
                yield from _marked(" ", self._lines[start : each.start])
                yield from _marked("-", self._lines[each.start : each.stop])
                yield from _marked("+", each.lines)
                start = each.stop
            yield from _marked(" ", self._lines[start:stop])


def _leading(authors: list[str], quotable: Set[str]) -> int:
    return next((n for n, author in enumerate(authors) if author not in quotable), len(authors))


def _range(start: int, stop: int) -> str:
    return f"{start + 1},{stop - start}" if stop > start else f"{start},0"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield (
            mark + line if line.endswith("\n") else f"{mark}{line}\n\\ No newline at end of file\n"
        )


def _split(text: str | None) -> list[str]:
    return io.StringIO(text or "", newline="\n").readlines()
