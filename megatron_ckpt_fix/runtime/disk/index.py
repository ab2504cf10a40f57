"""Checks a `.metadata` against itself and the files. It has no checksum of its own."""

import math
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
    promised: set[tuple[str, object]] = set()
    for key, entry in index.state_dict_metadata.items():
        if not hasattr(entry, "chunks"):
            promised.add((key, None))
            continue
        promised.update((key, tuple(chunk.offsets)) for chunk in entry.chunks)
    stored = {(k.fqn, None if k.offset is None else tuple(k.offset)) for k in index.storage_data}
    # A tool that drops a key may leave its places behind.
    stored = {item for item in stored if item[0] in index.state_dict_metadata}
    if unmatched := promised ^ stored:
        key = min(key for key, _ in unmatched)
        return f"its list of items and its list of file positions disagree about {key!r}"
    places = {(str(place.relative_path), place.offset) for place in index.storage_data.values()}
    if len(places) != len(index.storage_data):
        return "two items have the same position in a file"
    if not all(map(is_plain_name, file_sizes(index))):
        return "it names a file outside its folder"
    return None


def _chunks_fit(size: Sequence[int], chunks: list[Any]) -> bool:
    boxes = {(tuple(chunk.offsets), sizes_within(size, chunk)) for chunk in chunks}
    whole, volumes = math.prod(size), [math.prod(sizes) for _, sizes in boxes]
    if sum(volumes) != whole:  # A single rank may save a part of a tensor.
        listed = [math.prod(chunk.sizes) for chunk in chunks]
        return sum(listed) < whole and all(listed)
    # A chunk that has moved shifts the centre of mass. That spares comparing every two.
    return all(
        whole * length
        == sum(v * (2 * at[n] + sizes[n]) for v, (at, sizes) in zip(volumes, boxes, strict=True))
        for n, length in enumerate(size)
    )
