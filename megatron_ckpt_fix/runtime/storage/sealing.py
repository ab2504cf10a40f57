"""Writes the sidecar at the end of a save. Each rank describes the files that it wrote."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from ..collectives import broadcast_from_rank_0
from ..disk import sidecar
from ..disk.durable import replacing
from ..disk.permissions import are_replaceable
from ..errors import Damaged
from ..joint_save import ending_of, note_written, shared_ending, staging_of, with_folder, writing_to
from ..parcels import Delivery, Parcel
from ..paths import COMMON, CONFIG, INDEX, SHARD, SIDECAR, AnyPath, is_local
from .shard_owners import own_shards

_attachments: dict[str, dict[str, bytes]] = {}  # By folder, until its save ends.


def attach(checkpoint: AnyPath, files: dict[str, bytes]) -> None:
    """Has this rank write these files too when the save is sealed, and list them in the sidecar."""

    def keep(folder: AnyPath) -> None:
        _attachments.pop(str(folder), None)
        if files:
            _attachments[str(folder)] = files

    with_folder(checkpoint, keep)


def seal(checkpoint: AnyPath, backend: str) -> None:
    attached = _attachments.pop(str(checkpoint), {})
    if not is_local(checkpoint) or backend != "torch_dist":
        return
    folder = Path(checkpoint)
    # Sealing replaces metadata.json. A tree that stages its own saves may have moved it by now.
    if shared_ending(checkpoint) or broadcast_from_rank_0(
        lambda: (folder / CONFIG).exists() and are_replaceable(folder, [CONFIG])
    ):
        seal_files(folder, [], attached)


def seal_files(folder: Path, others: list[Path], attached: dict[str, bytes] | None = None) -> None:
    """Every rank calls it, with the files that it wrote apart from its shards."""
    save, entries = writing_to(folder), {}
    config_folder = Path(staging_of(folder))

    def write(deliveries: list[Delivery]) -> None:
        files = {k: v for part in deliveries[0].distinct_values() for k, v in part.items()}
        seen = set(os.listdir(folder))
        unlisted = files.keys() - seen.union(os.listdir(config_folder))  # A mount may cache that.
        if all((folder / name).exists() for name in unlisted):  # Else ranks have their own disks.
            rest = (n for n in seen - files.keys() if n in (INDEX, COMMON) or SHARD.search(n))
            sidecar.write(config_folder, files | _described(folder / name for name in sorted(rest)))

    with ending_of(folder) as ending:
        with ending.holding_errors():
            _write_attached(folder, attached or {})
            names = [*own_shards(folder, save.separation_hint if save else ""), *(attached or ())]
            entries = _described([*others, *(folder / name for name in names)])
            note_written(folder, attached or ())
        ending.send([Parcel.of(entries)], write)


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


def _described(paths: Iterable[Path]) -> dict[str, sidecar.Entry]:
    entries = {}
    for path in paths:
        # An older save's broken leftover gets no entry, so no load will accept it.
        with contextlib.suppress(Damaged):
            entries[path.name] = sidecar.describe(path)
    return entries
