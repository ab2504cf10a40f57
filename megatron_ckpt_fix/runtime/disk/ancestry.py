"""`ckpt_ancestry.json`: the saves that a checkpoint descends from.

The saves of one job are a branch, and are numbered. A record lists each branch that leads to it,
with the number of the last save that was taken from that branch. So it grows with the restarts,
not with the saves, and still holds once the checkpoints in between have been deleted.

A run's folder keeps a copy of its last save's record in `ckpt_head.json`, for when that save is
gone.
"""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

from ..errors import Damaged
from ..paths import ANCESTRY, CONFIG, HEAD, SIDECAR
from . import sidecar
from .durable import replacing

_VERSION = 1
_MOST_BYTES = 16 << 20


class Record(NamedTuple):
    line: dict[str, int]  # By branch, the number of the last save that counts, up to this one.
    branch: str = ""  # Its own. Empty in a record that stands in for a missing one.
    time: float = 0.0  # When the save began.
    name: str = ""  # Its folder's, when it was saved.
    parent: str = ""  # The path to the checkpoint that the job had last loaded or saved.
    parent_id: str = ""  # Empty if that one has no record.
    unknown_to: int = -1  # Up to this iteration, it descends from saves without a record.
    has_optimizer: bool = False
    files: tuple[str, ...] = ()  # What the loop adds once the save is in place.
    # Where non-persistent saves have a folder of their own: the path from this save's parent
    # folder to that one, or from that one back.
    other_home: str = ""

    @property
    def id(self) -> str:
        return f"{self.branch}-{self.line[self.branch]}" if self.branch else ""

    def descends_from(self, other: "Record") -> bool:
        """Also true of itself."""
        return bool(other.branch) and other.line[other.branch] <= self.line.get(other.branch, 0)


def read(checkpoint: Path) -> Record | None:
    """None if it has none that can be trusted. That only makes its ancestry unknown."""
    record = _read(checkpoint / ANCESTRY)
    return None if record is None or is_overwritten(checkpoint) else record


def read_head(folder: Path) -> Record | None:
    return _read(folder / HEAD)


def is_overwritten(checkpoint: Path) -> bool:
    """Whether stock Megatron has saved over our save, and left our files behind."""
    try:
        is_sealed = (checkpoint / SIDECAR).exists() and (checkpoint / CONFIG).exists()
        return is_sealed and not (sidecar.is_expected(checkpoint) or sidecar.current(checkpoint))
    except Damaged:
        return True
    except OSError:  # It proves nothing, and whoever reads this checkpoint will report it.
        return False


def write(checkpoint: Path, record: Record) -> None:
    _write(checkpoint / ANCESTRY, record)


def write_head(folder: Path, record: Record) -> None:
    _write(folder / HEAD, record)


def _read(path: Path) -> Record | None:
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return None
        found = json.loads(path.read_bytes())
        if (found["version"], found["crc32"]) != (_VERSION, _checksum(found["record"])):
            return None
        record = Record(**found["record"])
        record = record._replace(files=tuple(record.files))
        return record if _is_well_formed(record) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def _is_well_formed(record: Record) -> bool:
    return (
        all(type(value) is type(usual) for value, usual in zip(record, Record({}), strict=True))
        and all(isinstance(number, int) for number in record.line.values())
        and all(isinstance(name, str) for name in record.files)
        and record.branch in (*record.line, "")
    )


def _write(path: Path, record: Record) -> None:
    fields = record._asdict()
    text = json.dumps({"version": _VERSION, "crc32": _checksum(fields), "record": fields}, indent=1)
    with replacing(path, follow_link=False) as temporary:
        Path(temporary).write_text(text)


def _checksum(fields: object) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
