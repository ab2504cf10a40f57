"""Turns a rank's snapshot into parcels, such that replicas send nothing twice.

The tensors' names are the rows of a few sheets, and a rank fills some of their cells. The rows are
the same on all ranks that hold one shard of the model, so they are sent once for each shard.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

import numpy

from .. import components
from ..collectives import rank
from ..garbage import collector_paused
from ..parcels import Parcel

CELL = numpy.dtype([("column", "<u4"), ("row", "<u4")])
# What few ranks have of their own, and what each has.
MOSTLY_SHARED = "setup", "drawn", "run", "flaws", "unread", "left_out", "errors"
OF_EACH_RANK = "coordinates", "random", "unsaved_random"
_OF_MODEL = components.WEIGHTS, components.BUFFERS


class PlainSnapshot(TypedDict):
    """A rank's `Snapshot` in built-in types. Local checkpoints store it, so it is a format too."""

    coordinates: list[int]
    setup: set[str]
    sums: dict[Any, int]  # By component, name, the shard's offset, and the rank that holds it.
    kinds: dict[tuple[str, str], str]  # Each tensor's shape and dtype.
    facts: dict[tuple[str, str], list[str]]
    random: dict[str, list[str]]
    unsaved_random: dict[str, list[str]]  # At a save: the streams that it does not hold.
    drawn: set[str]
    run: dict[str, Any]
    flaws: dict[str, list[str]]
    unread: set[tuple[str, str]]
    left_out: dict[str, str]
    errors: list[str]


Row = tuple[str, tuple[int, ...], str]  # A name, the shard's offset, and the whole tensor's shape.
_Entry = tuple[Any, Row, int]  # A column, a row and a value.


class Packed(NamedTuple):
    """The order of the parcels. Each sheet has two: its columns and further rows, and its cells."""

    rows: Any
    mostly_shared: Any
    of_each_rank: Any
    # Whole copies, which are compared. They are apart, so that one's differences cost no others.
    weight_columns: Any
    weights: Any
    buffer_columns: Any
    buffers: Any
    state_columns: Any
    state: Any
    share_columns: Any
    shares: Any  # Parts of a copy that several ranks hold between them. They are summed.
    fact_columns: Any
    facts: Any


def of_rank(name: str, number: int) -> str:
    """The name of a parameter whose place in the whole model is unknown."""
    return f"{name} (rank {number})"


@collector_paused()
def pack(snapshot: PlainSnapshot) -> Packed:
    copies: dict[str, list[_Entry]] = {components.WEIGHTS: [], components.BUFFERS: [], "": []}
    shares: list[_Entry] = []
    rows: dict[Row, int] = {}
    own = rank()
    for (component, name, offset, holder), value in snapshot["sums"].items():
        shape, _, dtype = snapshot["kinds"].get((component, name), "").partition(" ")
        row = name, offset, shape
        if component in _OF_MODEL:
            rows.setdefault(row, len(rows))
        if holder == own:
            copies.get(component, copies[""]).append(((component, dtype), row, value))
        else:
            shares.append(((component, dtype, holder), row, value))
    named = {row[0]: row for row in rows}
    facts: list[_Entry] = []
    for fact, labels in snapshot["facts"].items():
        for label in labels:  # Without the rank, so that its replicas send the same.
            name = label.removesuffix(of_rank("", own))
            facts.append(((fact, name != label), named.get(name, (name, (), "")), 0))
    names = Parcel.of(list(rows))
    parcels = [names, _fields(snapshot, MOSTLY_SHARED), _fields(snapshot, OF_EACH_RANK)]
    for entries in copies.values():
        columns, cells, values = _sheet(entries, rows)
        parcels += columns, Parcel(cells + numpy.array(values, "<u8").tobytes())
    columns, cells, values = _sheet(shares, rows)
    parcels += columns, Parcel(cells, values, context=names.label + columns.label)
    columns, cells, _ = _sheet(facts, rows)
    return Packed._make([*parcels, columns, Parcel(cells)])


def _sheet(entries: list[_Entry], rows: dict[Row, int]) -> tuple[Parcel, bytes, list[int]]:
    columns: dict[Any, int] = {}
    further: dict[Row, int] = {}
    cells = []
    for column, row, _ in entries:
        number = rows[row] if row in rows else len(rows) + further.setdefault(row, len(further))
        cells.append((columns.setdefault(column, len(columns)), number))
    heading = Parcel.of((list(columns), list(further)))
    return heading, numpy.array(cells, CELL).tobytes(), [value for _, _, value in entries]


def _fields(snapshot: Any, names: Iterable[str]) -> Parcel:
    """Sets are sorted, since each process has its own order for them."""
    values = (snapshot[name] for name in names)
    return Parcel.of([sorted(value) if isinstance(value, set) else value for value in values])
