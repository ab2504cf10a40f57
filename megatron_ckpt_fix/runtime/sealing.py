"""Writes the sidecar at the end of a save. Each rank describes the files that it wrote."""

import contextlib
import pickle
from pathlib import Path

from . import sidecar
from .errors import Damaged
from .index import file_sizes
from .layout import COMMON, CONFIG, INDEX, SHARD, SIDECAR, AnyPath, is_local
from .permissions import are_replaceable
from .ranks import failing_together, from_first_rank, gathered, own_files


def seal(checkpoint: AnyPath, backend: str) -> None:
    if not is_local(checkpoint) or backend != "torch_dist":
        return
    folder = Path(checkpoint)
    # Sealing replaces metadata.json. A tree that stages its own saves may have moved it by now.
    if from_first_rank(lambda: (folder / CONFIG).exists() and are_replaceable(folder, [CONFIG])):
        names = [n for n in own_files(folder) if n in (INDEX, COMMON) or SHARD.search(n)]
        seal_files(folder, names)


def seal_files(folder: Path, names: list[str]) -> None:
    """Takes those that this rank wrote."""
    entries = {}
    with failing_together():
        for name in names:
            # An older save's broken leftover gets no entry, so no load will accept it.
            with contextlib.suppress(Damaged):
                entries[name] = sidecar.describe(folder / name)
    parts = gathered(entries)
    from_first_rank(lambda: _write(folder, parts))


def reseal_index(checkpoint: AnyPath) -> None:
    """For when Megatron itself has rewritten the index."""
    folder = Path(checkpoint)
    if sidecar.is_expected(folder) and (folder / SIDECAR).exists():
        files = sidecar.Sidecar(folder).files
        sidecar.write(folder, files | {INDEX: sidecar.describe(folder / INDEX)})


def _write(folder: Path, parts: list[dict[str, sidecar.Entry]]) -> None:
    if all(parts[1:]) or _sees_every_shard(folder):
        sidecar.write(folder, {name: entry for part in parts for name, entry in part.items()})


def _sees_every_shard(folder: Path) -> bool:
    """A rank without files may have had nothing to write, or may have a disk of its own."""
    index = pickle.loads((folder / INDEX).read_bytes())  # This rank has just written it.
    return all((folder / name).exists() for name in file_sizes(index))
