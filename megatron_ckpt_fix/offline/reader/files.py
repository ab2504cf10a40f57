"""The folder's files, by their names and sizes."""

import hashlib
import itertools
import json
import os
from pathlib import Path

from ...runtime.disk import layout_map
from ...runtime.disk.checked_files import open_file
from ...runtime.disk.index import check_file, furthest_ends
from ...runtime.errors import CheckpointFixError, Damaged
from ...runtime.paths import (
    COMMON,
    CONFIG,
    INDEX,
    LATEST_TRAIN_STATE,
    MANIFEST,
    RUN_CONFIG,
    SHARD,
    SIDECAR,
    TEMPORARY,
    TRAIN_STATE,
    is_layout_map,
    is_plain_name,
    is_sidecar,
)
from ..workers import Team
from .checkpoint import Checkpoint
from .locate import Location, require_torch_dist
from .pytorch_checkpoint import open_plain


def open_checkpoint(folder: Path, team: Team) -> Checkpoint:
    team.on_every_rank(lambda: require_torch_dist(folder))
    return team.on_every_rank(lambda: open_plain(folder) or Checkpoint(folder))


def open_complete(folder: Path, team: Team) -> Checkpoint:
    checkpoint = open_checkpoint(folder, team)
    if damage := damaged_files(checkpoint, team):
        raise Damaged(damage[min(damage)])
    return checkpoint


def damaged_files(checkpoint: Checkpoint, team: Team) -> dict[str, str]:
    ends = furthest_ends((item.file, item.start + item.length) for item in checkpoint.items)

    def flaw(name: str) -> str:
        try:
            checkpoint.file(name)  # Compares it with the sidecar.
            check_file(checkpoint.folder / name, ends[name])
        except Damaged as error:
            return str(error)
        return ""

    flaws = team.map("Finding the files", flaw, list(ends))
    return {name: found for name, found in zip(ends, flaws, strict=True) if found}


def absent_loop_files(location: Location) -> list[Path]:
    """Megatron-Bridge needs both. Megatron-LM has its arguments in the common state instead."""
    paths = [location.folder / name for name in (RUN_CONFIG, TRAIN_STATE)]
    signs = *paths, (location.parent or location.folder.parent) / LATEST_TRAIN_STATE
    return [path for path in paths if not path.exists()] if any(map(Path.exists, signs)) else []


def leftovers(checkpoint: Checkpoint) -> list[str]:
    """What an older or a killed save has left in the folder."""
    used = {item.file for item in checkpoint.items}
    if checkpoint.stored.sidecar:
        used.update([SIDECAR, *layout_map.names_in(checkpoint.stored)])
    return [
        name
        for name in sorted(set(os.listdir(checkpoint.folder)) - used)
        if name in (COMMON, SIDECAR)
        or is_layout_map(name)
        or name.startswith(TEMPORARY)
        # A writer with nothing to write leaves an empty file.
        or (SHARD.match(name) and (checkpoint.folder / name).lstat().st_size)
    ]


def companions(checkpoint: Checkpoint) -> dict[str, Path]:
    """The files that the framework or the user has put beside the checkpoint's own."""
    top, found = checkpoint.folder, {}
    own = {CONFIG, INDEX, MANIFEST, *leftovers(checkpoint)}
    own.update(item.file for item in checkpoint.items)
    for name in itertools.filterfalse(is_sidecar, sorted(set(os.listdir(top)) - own)):
        for path in (top / name).rglob("*") if (top / name).is_dir() else [top / name]:
            if path.is_file() and not SHARD.match(name):
                found[str(path.relative_to(top))] = path
    return found


def read_manifest(folder: Path) -> dict[str, str]:
    """Each file's SHA-256 in Megatron's optional integrity.json."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        found = json.loads(path.read_bytes())
        files, algorithm = dict(found["files"].items()), found.get("algorithm", "sha256")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error!r})") from None
    if algorithm != "sha256":
        raise CheckpointFixError(f"{path} uses {str(algorithm)[:40]!r}, and only sha256 is known")
    if not all(map(is_plain_name, files)):
        raise Damaged(f"{path} is damaged: it names a file outside its folder")
    return files


def sha256_of(path: Path) -> str:
    digest, block = hashlib.sha256(), memoryview(bytearray(256 << 10))
    with open_file(path) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()
