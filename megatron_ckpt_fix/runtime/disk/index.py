"""Checks a `.metadata` against itself and the files. It has no checksum of its own."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import Damaged
from ..paths import is_plain_name


def check_index(index: Any, path: Path) -> None:
    """That each listed item has a place of its own."""
    try:
        flaw = _flaw(index)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        flaw = f"it is not an index of a checkpoint ({error})"
    if flaw:
        raise Damaged(f"{path} is damaged: {flaw}")


def check_chunks(key: str, size: Sequence[int], chunks: list[Any], path: Path) -> None:
    try:
        fit = _chunks_fit(size, chunks)
    except (AttributeError, TypeError, ValueError):
        fit = False
    if not fit:
        raise Damaged(f"{path} is damaged: the chunks of {key!r} do not fit together")


def sizes_within(size: Sequence[int], chunk: Any) -> tuple[int, ...]:
    """With torch's validation off, a filler may run past its tensor's end. That part is unused."""
    spans = zip(chunk.offsets, chunk.sizes, size, strict=True)
    return tuple(max(0, min(length, end - start)) for start, length, end in spans)


def check_files(index: Any, folder: Path) -> None:
    """Reads only their sizes."""
    for name, size in file_sizes(index).items():
        check_file(folder / name, size)


def check_file(path: Path, size: int) -> None:
    """That it is there, and has at least that many bytes."""
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    found = path.stat().st_size
    if found < size:
        raise Damaged(f"{path} is truncated: it has {found:,} of {size:,} bytes")


def file_sizes(index: Any) -> dict[str, int]:
    places = index.storage_data.values()
    return furthest_ends(
        (str(place.relative_path), place.offset + place.length) for place in places
    )


def furthest_ends(ends: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Takes each item's file and end, and gives the size that each file must have."""
    sizes: dict[str, int] = {}
    for name, end in ends:
        sizes[name] = max(sizes.get(name, 0), end)
    return sizes


def _flaw(index: Any) -> str | None:
    """It makes no object for each item, since every rank does this for a million of them."""
    stored, starts = defaultdict(list), defaultdict(list)
    for item, place in index.storage_data.items():
        stored[item.fqn].append(item.offset)
        starts[place.relative_path].append(place.offset)
        operator.index(place.offset + place.length)  # Both must be whole numbers.
    # A tool that drops a key may leave its places behind.
    entries = index.state_dict_metadata.items()
    if unmatched := [key for key, entry in entries if not _agree(entry, stored.get(key, []))]:
        key = min(unmatched)
        return f"its list of items and its list of file positions disagree about {key!r}"
    if any(len(set(offsets)) != len(offsets) for offsets in starts.values()):
        return "two items have the same position in a file"
    if not all(is_plain_name(str(name)) for name in starts):
        return "it names a file outside its folder"
    return None


def _agree(entry: Any, offsets: list[Any]) -> bool:
    promised = [chunk.offsets for chunk in entry.chunks] if hasattr(entry, "chunks") else [None]
    return promised == offsets or set(map(_as_key, promised)) == set(map(_as_key, offsets))


def _as_key(offsets: Any) -> object:
    return offsets if offsets is None or isinstance(offsets, tuple) else tuple(offsets)


def _chunks_fit(size: Sequence[int], chunks: list[Any]) -> bool:
    boxes = [(chunk.offsets, chunk.sizes) for chunk in chunks]
    starts, lengths = _columns(boxes, len(size))
    ends = (max(map(operator.add, *axis)) for axis in zip(starts, lengths, strict=True))
    is_usual = all(map(operator.le, ends, size)) and all(min(axis) >= 0 for axis in lengths)
    if not (is_usual and len({tuple(at) for at, _ in boxes}) == len(boxes)):
        boxes = list({(tuple(chunk.offsets), sizes_within(size, chunk)) for chunk in chunks})
        starts, lengths = _columns(boxes, len(size))
    whole, volumes = math.prod(size), [math.prod(sizes) for _, sizes in boxes]
    if sum(volumes) != whole:  # A single rank may save a part of a tensor.
        listed = [math.prod(chunk.sizes) for chunk in chunks]
        return sum(listed) < whole and all(listed)

    def weighted(column: Sequence[int]) -> int:
        return sum(map(operator.mul, volumes, column))

    # A chunk that has moved shifts the centre of mass. That spares comparing every two.
    return all(
        whole * length == 2 * weighted(starts[n]) + weighted(lengths[n])
        for n, length in enumerate(size)
    )


def _columns(boxes: list[Any], axes: int) -> list[list[Any]]:
    """The boxes' starts along each axis, and their lengths. Loops over those run in C."""
    padding = [0] * axes  # It changes no sum, and fails a box with another number of axes.
    return [list(zip(*[box[part] for box in boxes], padding, strict=True)) for part in (0, 1)]
