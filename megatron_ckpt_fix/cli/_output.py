"""Printing that the commands share. Text from a file is only ever printed as text."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence

_COLOURS = {
    "green": ("exact", "applied", "in-source", "fixed-upstream", "patched"),
    "red": ("crash", "silent drift", "untested", "unrecognised", "shadowed", "missing"),
}


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def printable(text: str) -> str:
    if not text.isprintable():
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_line(text: str = "") -> None:
    print(printable(text))


def print_columns(rows: Iterable[Sequence[str]]) -> None:
    """For long lists, which `print_table` would take seconds to lay out."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), 100) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console  # Here, since it is slow to import.
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(text), style=_colour(text)) for text in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # A row stays one line in a log.
    console.print(table)


def _colour(text: str) -> str:
    return next((name for name, words in _COLOURS.items() if text.startswith(words)), "")
