"""Printing that the commands share."""

import argparse
import json
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_COLOURS = {
    "green": ("exact", "applied", "in-source", "fixed-upstream", "patched"),
    "red": ("crash", "silent drift", "untested", "unrecognised", "shadowed", "missing"),
}


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # A row stays one line in a log.
    console.print(table)


def _cell(text: str) -> Text:
    colour = next((name for name, words in _COLOURS.items() if text.startswith(words)), "")
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style=colour)
