"""`ckpt_guard.json`: the guard's record of the live state, as it was at the save."""

import json
import zlib
from pathlib import Path
from typing import Any

from ..errors import Damaged, require_version
from ..paths import GUARD, is_plain_name
from . import sidecar
from .durable import replacing

_VERSION = 1
Record = dict[str, Any]


def write(folder: Path, witness: Path, record: Record) -> None:
    """`witness` is a file of the same save, which any later save would replace."""
    path = witness.relative_to(folder).as_posix()
    record = record | {"witness": [path, sidecar.describe(witness)]}
    text = json.dumps({"version": _VERSION, "crc32": checksum(record), "record": record})
    with replacing(folder / GUARD, follow_link=False) as temporary:
        Path(temporary).write_text(text)


def read(folder: Path) -> Record | None:
    """None if there is none, or if a save without the guard has left it behind."""
    path = folder / GUARD
    if not path.exists():
        return None
    try:
        found = json.loads(path.read_bytes())
        require_version(found["version"], _VERSION, path, Damaged)
        record: Record = found["record"]
        if found["crc32"] != checksum(record):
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


def checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
