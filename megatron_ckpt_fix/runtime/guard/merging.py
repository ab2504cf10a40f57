"""Makes one record of all ranks' fingerprints, on rank 0.

The work in Python is done once for each shard of the model, and for each copy that differs.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from ..disk.guard_record import Record, checksum
from ..parcels import Delivery, Parcel
from . import same_run
from .packing import CELL, MOSTLY_SHARED, OF_EACH_RANK, Packed, Row, of_rank

_Copy = tuple[list[int], int]  # The ranks that each hold it, and its sum.


class Merged(NamedTuple):
    record: Record
    flaws: dict[str, list[str]]  # With the names that each is about.
    left_out: dict[str, str]  # The reason for each name.


def merge(deliveries: Sequence[Delivery]) -> Merged:
    packed = Packed(*deliveries)
    shared = _by_field(MOSTLY_SHARED, packed.mostly_shared.distinct_values())
    each = _by_field(OF_EACH_RANK, packed.of_each_rank.value_of_each_rank())
    sheets = _Sheets(packed.rows)
    tensors = _tensors(packed, sheets)
    for component, name in set().union(*shared["unread"]):
        tensors.setdefault(component, {})[name] = []
    flaws: dict[str, list[str]] = defaultdict(list)
    for flaw, names in (item for found in shared["flaws"] for item in found.items()):
        flaws[flaw] += names
    record = {
        "ranks": len(each["coordinates"]),
        "layout": checksum(each["coordinates"]),
        "setup": sorted(set().union(*shared["setup"])),
        "tensors": tensors,
        "facts": _facts(packed, sheets),
        "random": _by_stream(each["random"]),
        "unsaved_random": _by_stream(each["unsaved_random"]),
        "drawn": sorted(set().union(*shared["drawn"])),
        "flaws": sorted(flaws),
        "run": same_run.merge(shared["run"]),
        "errors": sorted(set().union(*shared["errors"])),
    }
    left_out = {name: why for found in shared["left_out"] for name, why in found.items()}
    return Merged(record, flaws, left_out)


class _Sheet(NamedTuple):
    rows: list[Row]
    columns: list[Any]
    filled: list[tuple[Parcel, list[int]]]  # Each distinct way to fill it, with its ranks.

    def cells(self, content: bytes) -> Iterator[tuple[Any, Row]]:
        cells = numpy.frombuffer(content, CELL).tolist()
        return ((self.columns[column], self.rows[row]) for column, row in cells)

    def overlaid(self) -> tuple[bytes, Any]:
        """The cells that any rank has filled, and for each given cell which of those it is."""
        given = numpy.frombuffer(b"".join(parcel.label for parcel, _ in self.filled), numpy.uint64)
        cells, places = numpy.unique(given, return_inverse=True)
        return cells.tobytes(), places


class _Sheets:
    def __init__(self, rows: Delivery) -> None:
        self._rows, self._shard_of = rows.distinct_values(), rows.of_rank

    def of(self, columns: Delivery, cells: Delivery) -> Iterator[_Sheet]:
        ranks: Any = defaultdict(lambda: defaultdict(list))
        choices = zip(self._shard_of, columns.of_rank, cells.of_rank, strict=True)
        for rank, (shard, heading, filling) in enumerate(choices):
            ranks[shard, heading][filling].append(rank)
        headings = columns.distinct_values()
        for (shard, heading), fillings in ranks.items():
            names, further = headings[heading]
            filled = [(cells.parcels[number], held) for number, held in fillings.items()]
            yield _Sheet(self._rows[shard] + further, names, filled)


def _tensors(packed: Packed, sheets: _Sheets) -> dict[str, dict[str, list[str]]]:
    """By component and name: the sum, the shape and dtype, and a digest if its copies differ."""
    boxes: dict[tuple[str, str], dict[Any, list[_Copy]]] = defaultdict(dict)
    kinds: dict[tuple[str, str], tuple[str, str]] = {}
    spread = set()

    def add(column: Any, row: Row, copy: _Copy) -> tuple[str, str]:
        key = column[0], row[0]
        boxes[key].setdefault(row[1], []).append(copy)
        kind = row[2], column[1]
        if kind > kinds.setdefault(key, kind):  # State that is absent has no dtype.
            kinds[key] = kind
        return key

    for pair in (
        (packed.weight_columns, packed.weights),
        (packed.buffer_columns, packed.buffers),
        (packed.state_columns, packed.state),
    ):
        for sheet in sheets.of(*pair):
            for parcel, ranks in sheet.filled:
                half = len(parcel.label) // 2
                values = numpy.frombuffer(parcel.label[half:], "<u8").tolist()
                for cell, value in zip(sheet.cells(parcel.label[:half]), values, strict=True):
                    add(*cell, (ranks, value))
    for sheet in sheets.of(packed.share_columns, packed.shares):
        cells, places = sheet.overlaid()
        totals = numpy.zeros(len(cells) // CELL.itemsize, numpy.uint64)
        numpy.add.at(totals, places, numpy.concatenate([each.numbers for each, _ in sheet.filled]))
        holders = {column: [column[2]] for column in sheet.columns}
        for (column, row), value in zip(sheet.cells(cells), totals.tolist(), strict=True):
            spread.add(add(column, row, (holders[column], value)))
    tensors: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for key, copies in boxes.items():
        total, *digest = _summary([copies[box] for box in sorted(copies)], key in spread)
        tensors[key[0]][key[1]] = [total, " ".join(kinds[key]), *digest]
    return dict(tensors)


def _summary(boxes: list[list[_Copy]], is_spread: bool) -> list[str]:
    if not is_spread and all(value == box[0][1] for box in boxes for _, value in box):
        return [f"{sum(box[0][1] for box in boxes) % 2**64:x}"]
    values = list(map(_by_holder, boxes))
    digest = [checksum(values)] if any(len(set(held)) > 1 for held in values) else []
    return [f"{sum(held[0] for held in values) % 2**64:x}", *digest]


def _by_holder(copies: list[_Copy]) -> list[int]:
    totals: dict[int, int] = {}
    for ranks, value in copies:
        for rank in ranks:
            totals[rank] = totals.get(rank, 0) + value
    return [totals[rank] % 2**64 for rank in sorted(totals)]


def _facts(packed: Packed, sheets: _Sheets) -> list[list[Any]]:
    facts: dict[tuple[str, str], set[str]] = {}
    for sheet in sheets.of(packed.fact_columns, packed.facts):
        columns = [(facts.setdefault(fact, set()), is_own) for fact, is_own in sheet.columns]
        sheet = sheet._replace(columns=columns)
        has_own = any(is_own for _, is_own in columns)
        filled = [(each.label, ranks) for each, ranks in sheet.filled] if has_own else []
        for cells, ranks in filled or [(sheet.overlaid()[0], [])]:
            for (names, is_own), row in sheet.cells(cells):
                names.update([of_rank(row[0], rank) for rank in ranks] if is_own else row[:1])
    return [[kind, json.loads(text), sorted(names)] for (kind, text), names in facts.items()]


def _by_field(fields: Sequence[str], parcels: list[list[Any]]) -> dict[str, list[Any]]:
    return {field: [values[at] for values in parcels] for at, field in enumerate(fields)}


def _by_stream(ranks: list[dict[str, list[str]]]) -> dict[str, list[list[str]]]:
    names = dict.fromkeys(name for streams in ranks for name in streams)
    return {name: [streams.get(name, []) for streams in ranks] for name in names}
