"""Writes the sidecar at the end of a save. Each rank describes the files that it wrote."""

import contextlib
import pickle
from pathlib import Path

from ..collectives import broadcast_from_rank_0, failing_together, gather_to_rank_0
from ..disk import sidecar
from ..disk.durable import replacing
from ..disk.index import file_sizes
from ..disk.permissions import are_replaceable
from ..errors import Damaged
from ..paths import COMMON, CONFIG, INDEX, SHARD, SIDECAR, AnyPath, is_local
from .shard_owners import scatter_file_names

_attachments: dict[str, dict[str, bytes]] = {}  # By folder, until its save ends.


def attach(checkpoint: AnyPath, files: dict[str, bytes]) -> None:
    """Has this rank write these files too when the save is sealed, and list them in the sidecar."""
    _attachments.pop(str(checkpoint), None)
    if files:
        _attachments[str(checkpoint)] = files


def seal(checkpoint: AnyPath, backend: str) -> None:
    attached = _attachments.pop(str(checkpoint), {})
    if not is_local(checkpoint) or backend != "torch_dist":
        return
    folder = Path(checkpoint)
    # Sealing replaces metadata.json. A tree that stages its own saves may have moved it by now.
    if broadcast_from_rank_0(
        lambda: (folder / CONFIG).exists() and are_replaceable(folder, [CONFIG])
    ):
        names = [n for n in scatter_file_names(folder) if n in (INDEX, COMMON) or SHARD.search(n)]
        seal_files(folder, names, attached)


def seal_files(folder: Path, names: list[str], attached: dict[str, bytes] | None = None) -> None:
    """Takes those that this rank wrote."""
    entries = {}
    with failing_together():
        _write_attached(folder, attached or {})
        for name in [*names, *(attached or ())]:
            # An older save's broken leftover gets no entry, so no load will accept it.
            with contextlib.suppress(Damaged):
                entries[name] = sidecar.describe(folder / name)
    parts = gather_to_rank_0(entries)
    broadcast_from_rank_0(lambda: _write(folder, parts))


def reseal_index(checkpoint: AnyPath) -> None:
    """For when Megatron itself has rewritten the index."""
    folder = Path(checkpoint)
    if sidecar.is_expected(folder) and (folder / SIDECAR).exists():
        files = sidecar.Sidecar(folder).files
        sidecar.write(folder, files | {INDEX: sidecar.describe(folder / INDEX)})


def _write_attached(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        with replacing(folder / name, follow_link=False) as temporary:
            Path(temporary).write_bytes(content)


def _write(folder: Path, parts: list[dict[str, sidecar.Entry]]) -> None:
    if all(parts[1:]) or _sees_every_shard(folder):
        sidecar.write(folder, {name: entry for part in parts for name, entry in part.items()})


def _sees_every_shard(folder: Path) -> bool:
    """A rank without files may have had nothing to write, or may have a disk of its own."""
    index = pickle.loads((folder / INDEX).read_bytes())  # This rank has just written it.
    return all((folder / name).exists() for name in file_sizes(index))
