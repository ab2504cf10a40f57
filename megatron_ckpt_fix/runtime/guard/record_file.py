"""`ckpt_guard.json`: the fingerprints of all ranks' live state, merged, as it was at the save."""

import json
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..disk import sidecar
from ..disk.durable import replacing
from ..errors import Damaged
from ..paths import GUARD, is_plain_name

_VERSION = 1
Record = dict[str, Any]


def merge(shares: list[dict[str, Any]]) -> Record:
    """Takes each rank's `Snapshot.as_plain()`, in the order of the ranks."""
    facts: dict[tuple[str, str], set[str]] = defaultdict(set)
    streams: dict[str, list[Any]] = {}
    for rank, share in enumerate(shares):
        for key, names in share["facts"].items():
            facts[key].update(names)
        for stream, digests in share["random"].items():
            streams.setdefault(stream, [[]] * len(shares))[rank] = digests
    return {
        "ranks": len(shares),
        "layout": _checksum([share["coordinates"] for share in shares]),
        "setup": sorted(set().union(*(share["setup"] for share in shares))),
        "tensors": _merged_tensors(shares),
        "facts": [[kind, json.loads(text), sorted(names)] for (kind, text), names in facts.items()],
        "random": streams,
        "errors": sorted({error for share in shares for error in share["errors"]}),
    }


def _merged_tensors(shares: list[dict[str, Any]]) -> dict[str, dict[str, list[str]]]:
    """By component and name: the sum, the shape and dtype, and a digest if its copies differ."""
    copies: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(int)))
    kinds: dict[tuple[str, str], str] = {}
    for share in shares:
        for (component, name, offset, holder), value in share["sums"].items():
            copies[component, name][offset][holder] += value
        for key, kind in share["kinds"].items():
            kinds[key] = max(kind, kinds.get(key, ""))  # State that is absent has no dtype.
    unread = set().union(*(share["unread"] for share in shares))
    tensors: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for (component, name), boxes in copies.items():
        values = [[v % 2**64 for _, v in sorted(boxes[box].items())] for box in sorted(boxes)]
        total = sum(held[0] for held in values) % 2**64
        spread = [_checksum(values)] if any(len(set(held)) > 1 for held in values) else []
        tensors[component][name] = [f"{total:x}", kinds[component, name], *spread]
    for component, name in unread:
        tensors[component][name] = []
    return dict(tensors)


def write(folder: Path, witness: Path, record: Record) -> None:
    """`witness` is a file of the same save, which any later save would replace."""
    path = witness.relative_to(folder).as_posix()
    record = record | {"witness": [path, sidecar.describe(witness)]}
    text = json.dumps({"version": _VERSION, "crc32": _checksum(record), "record": record})
    with replacing(folder / GUARD, follow_link=False) as temporary:
        Path(temporary).write_text(text)


def read(folder: Path) -> Record | None:
    """None if there is none, or if a save without the guard has left it behind."""
    path = folder / GUARD
    if not path.exists():
        return None
    try:
        found = json.loads(path.read_bytes())
        if found["version"] != _VERSION:
            raise Damaged(f"{path} is damaged, or from a newer megatron-ckpt-fix: upgrade it")
        record: Record = found["record"]
        if found["crc32"] != _checksum(record):
            raise ValueError("it fails its CRC-32")
        name, description = record["witness"]
        if not all(map(is_plain_name, name.split("/"))):
            raise ValueError("it names a file outside its folder")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(
            f"{path} is damaged ({error!r}). It holds only fingerprints, so you may remove it"
        ) from None
    is_current = (folder / name).is_file() and sidecar.describe(folder / name) == description
    return record if is_current else None


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
