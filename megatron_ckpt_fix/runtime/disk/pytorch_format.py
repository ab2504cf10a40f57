"""The files of a checkpoint that `megatron_ckpt_fix.pytorch` saves. Needs no torch."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Damaged, require_version
from ..paths import CONFIG, is_plain_name
from . import remembered

_BACKEND, _VERSION = "megatron_ckpt_fix.pytorch", 1
_LARGEST_HEADER = 100_000_000  # As safetensors itself has it.

SHARDED, FULL = "sharded", "full"
WEIGHTS = "model.safetensors"
OPTIMIZER = {FULL: "optimizer.pt", SHARDED: "optimizer_settings.pt"}
SCHEDULER = "scheduler.pt"
SCALER = "grad_scaler.pt"
RUN_CONFIG = "run_config.json"
CHECKSUMS = "megatron_ckpt_fix.crc32"  # In the header of the weights: each tensor's.


class Manifest(NamedTuple):
    """What `metadata.json` says."""

    layout: str
    ranks: int
    files: list[str]  # Apart from the shards, the index and the sidecars.

    def as_text(self) -> str:
        return json.dumps({"sharded_backend": _BACKEND, "version": _VERSION, **self._asdict()})


def read_manifest(folder: Path) -> Manifest | None:
    """None if another program wrote the folder."""
    path, content = folder / CONFIG, remembered.config(folder) or b""
    if _BACKEND.encode() not in content:
        return None
    try:
        found = json.loads(content)
        require_version(found["version"], _VERSION, path)
        manifest = Manifest(found["layout"], int(found["ranks"]), list(found["files"]))
        if manifest.layout not in OPTIMIZER or not all(map(is_plain_name, manifest.files)):
            raise ValueError("its layout or a file's name is unknown")
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error!r})") from None
    return manifest


def rank_file(rank: int) -> str:
    return f"rank{rank}.pt"


def weight_key(name: str) -> str:
    return f"model.{name}"


def state_key(name: str, kind: str) -> str:
    """As Megatron spells it, so that the offline commands know a moment when they see one."""
    return f"optimizer.state.{kind}.{weight_key(name)}"


def safetensors_header(file: Any) -> bytes:
    """With the 8 bytes before it, so that the tensors start where it ends."""
    start: bytes = file.read(8)
    (length,) = struct.unpack("<Q", start.ljust(8, b"\xff"))
    header = file.read(length) if length <= _LARGEST_HEADER else b""
    if len(header) < length:
        raise Damaged(f"{file.name} is damaged: its header is cut short or garbled")
    return start + bytes(header)
