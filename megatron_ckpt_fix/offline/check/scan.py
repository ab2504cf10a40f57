"""The one pass over a checkpoint's bytes."""

from collections import defaultdict
from typing import NamedTuple

from zlib_ng import zlib_ng

from ...runtime.errors import Damaged
from ..masters.links import Links, Part
from ..reader import keys
from ..reader.arrays import Array, bits_in, chunk_bits, flat, record_bytes
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint, Opened, OpenedChunk
from ..reader.dtypes import DTYPES
from ..reader.leaves import View
from .values import Mismatch, count_bad, mismatch

_BLOCK_BYTES = 256 << 10  # Still in the cache when its values are tested, after its CRC.


class Scanned(NamedTuple):
    damage: str = ""
    not_finite: int = 0
    negative: int = 0
    mismatches: tuple[tuple[int, Mismatch], ...] = ()  # By the link's number.
    names: frozenset[str] = frozenset()


class Scanner:
    def __init__(self, checkpoint: Checkpoint, links: Links) -> None:
        self._checkpoint, self._links = checkpoint, links
        self._gaps = links.gaps | links.possible_gaps
        self._pickled = set(checkpoint.pickled_items)
        self._parts: dict[Item, list[tuple[int, Part]]] = defaultdict(list)
        for number, link in enumerate(links.found):
            for part in link.parts:
                self._parts[part.master].append((number, part))

    def cost(self, item: Item) -> int:
        return item.length * (2 if item in self._parts else 1)

    def scan(self, item: Item) -> Scanned:
        try:
            return self._object(item) if item in self._pickled else self._chunk(item)
        except Damaged as error:
            return Scanned(damage=f"{error} (found at {item.key})")

    def _chunk(self, chunk: Item) -> Scanned:
        opened = self._checkpoint.open_chunk(chunk)
        view, role = opened.view, keys.role_of(chunk.key)
        opened.archive.verify(opened.archive.records.keys() - {"data.pkl", view.record})
        is_gap = bool(role.bucket) and (role.bucket, *chunk.offsets) in self._gaps
        bits, not_finite, negative = _read_record(opened, view, role.state, not is_gap)
        found = [(n, self._compare(bits, n, part)) for n, part in self._parts.get(chunk, ())]
        return Scanned("", not_finite, negative, tuple(f for f in found if f[1].elements))

    def _object(self, item: Item) -> Scanned:
        opened = self._checkpoint.open(item)
        leaves, names = self._checkpoint.contents(item, opened.archive)
        unread, not_finite, negative = set(opened.archive.records) - {"data.pkl"}, 0, 0
        for path, view in leaves.items() if keys.is_gathered_state(item.key) else ():
            if path and isinstance(view, View):
                _, odd, below_zero = _read_record(opened, view, path[-1], True)
                not_finite, negative = not_finite + odd, negative + below_zero
                unread.discard(view.record)
        opened.archive.verify(unread)
        return Scanned("", not_finite, negative, names=names)

    def _compare(self, masters: Array, number: int, part: Part) -> Mismatch:
        weight, found = self._links.found[number].weight, Mismatch()
        dtype = self._checkpoint.tensors[weight.key].dtype
        try:
            weights = flat(chunk_bits(self._checkpoint, weight))
        except Damaged:  # The weight's own scan reports it.
            return found
        for source, target in part.blocks():
            differing = mismatch(masters[source], weights[target], dtype)
            if differing.elements:
                found = found.plus(differing)
        return found


def _read_record(
    opened: Opened | OpenedChunk, view: View, state: str, tests_values: bool
) -> tuple[Array, int, int]:
    """Checks its CRC. Gives the tensor, and how many of its values are not finite, and negative."""
    record = record_bytes(opened, view.record)
    bits, step = flat(bits_in(record, view)), _BLOCK_BYTES // DTYPES[view.dtype].size
    crc = not_finite = negative = 0
    for n in range(max(-(-len(record) // _BLOCK_BYTES), -(-view.count // step))):
        crc = zlib_ng.crc32(record[n * _BLOCK_BYTES : (n + 1) * _BLOCK_BYTES].data, crc)
        if tests_values:
            block = bits[n * step : (n + 1) * step]
            odd, below_zero = count_bad(block, view.dtype, state in keys.SECOND_MOMENTS)
            not_finite, negative = not_finite + odd, negative + below_zero
    opened.archive.check_crc(view.record, crc)
    return bits, not_finite, negative
