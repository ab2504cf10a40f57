"""The outcome of comparing two runs."""

from typing import NamedTuple


class Findings(NamedTuple):
    equal: list[str]
    changed: list[str]  # On purpose, so without a warning.
    left_out: list[str]  # Each with its reason.
    differences: dict[str, list[str]]  # By kind of warning. With any, the resume is not exact.
    remarks: dict[str, list[str]]  # By kind: warnings about a resume that may still be exact.

    def add_difference(self, kind: str, text: str) -> None:
        self.differences.setdefault(kind, []).append(text)
