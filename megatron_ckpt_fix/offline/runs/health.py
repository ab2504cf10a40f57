"""Are a save's files as they were written? Unlike `check`, this does not judge their values."""

import functools
import os
from pathlib import Path
from typing import NamedTuple, NoReturn

from zlib_ng import zlib_ng

from ...runtime.disk import presence
from ...runtime.disk.checked_files import CheckedFolder, check_config
from ...runtime.disk.index import check_file, furthest_ends
from ...runtime.disk.saves import Save
from ...runtime.errors import CheckpointFixError, Damaged, is_proven_damage
from ...runtime.paths import CONFIG, INDEX, MANIFEST, RUN_CONFIG, TEMPORARY, TRAIN_STATE, is_sidecar
from ..reader import keys
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint, OpenedChunk
from ..reader.facts import is_from_bridge, read_run_config
from ..reader.files import absent_loop_files, read_manifest, sha256_of
from ..reader.leaves import Leaves
from ..reader.locate import Interrupted, Location, OtherFormat, require_torch_dist
from ..reader.pytorch_checkpoint import open_plain
from ..reader.saved_maps import usable_maps
from ..reader.step_folders import Found, search
from ..workers import Team, isolated
from . import single_files
from .folder import VERLS_LOADER, is_step_folder

WHOLE = "whole"
DAMAGED = "damaged"  # Proven. This includes a save that is unfinished or gone.
UNVERIFIED = "unverified"  # It is in another format.
UNREADABLE = "unreadable"  # It may well be whole.
INTERRUPTED = "interrupted"  # It is complete, but a load must first move its files into place.

_BLOCK = 256 << 10


class Health(NamedTuple):
    state: str
    reason: str = ""  # Empty if it is whole.
    has_optimizer: bool | None = None  # None if that is not known.
    notes: tuple[str, ...] = ()  # On the parts of a whole one that were not read.
    map_flaws: tuple[str, ...] = ()  # They leave it whole, since it needs no map on its own layout.

    @property
    def remarks(self) -> list[str]:
        return [*self.notes, *self.map_flaws]


def health_of(save: Save, team: Team, quick: bool = False) -> Health:
    """Every rank must call it. `quick` reads only the index, the sizes and the small files."""
    recorded = save.record.has_optimizer if save.record else None
    try:
        team.on_every_rank(lambda: presence.require_present(save))
        if is_step_folder(save.folder):
            return _verify_step(save.folder, team, quick)
        return _verify(save.folder, team, quick)
    except Interrupted as error:
        return Health(INTERRUPTED, str(error), recorded)
    except OtherFormat as error:
        return Health(UNVERIFIED, error.description, recorded)
    except (CheckpointFixError, OSError) as error:
        has_optimizer = recorded if save.record else _lists_optimizer(save.folder)
        return Health(DAMAGED if is_proven_damage(error) else UNREADABLE, str(error), has_optimizer)


def lacks_both_loop_files(folder: Path) -> bool:
    """Of a checkpoint of Megatron-Bridge's that is otherwise whole. It writes them last."""
    if any((folder / name).exists() for name in (TRAIN_STATE, RUN_CONFIG)):
        return False
    return is_from_bridge(_common_state(_open(folder)))


def _lists_optimizer(folder: Path) -> bool | None:
    """A damaged save's index may still show that it had one."""
    try:
        require_torch_dist(folder)
        return any(map(keys.is_optimizer, Checkpoint(folder).tensors)) or None
    except (CheckpointFixError, OSError):  # The caller already has a reason to give.
        return None


def _verify_step(folder: Path, team: Team, quick: bool) -> Health:
    def parts() -> Found:
        for _ in os.walk(folder, onerror=_raise):  # The search would pass over a closed folder.
            pass
        if not any(path.is_dir() for path in folder.iterdir()):  # verl's retention leaves that.
            raise Damaged(f"{folder} holds no checkpoint")
        for path in sorted(folder.rglob("*.safetensors")):
            single_files.check_safetensors(path)
        if not (found := search(str(folder))):
            raise OtherFormat(f"{folder} holds no checkpoint in Megatron's `torch_dist` format")
        if found.missing:
            raise Damaged(next(iter(found.missing.values())))
        return found

    found = team.on_every_rank(parts)
    verified = [_verify(Path(part), team, quick) for part in found.checkpoints]
    team.on_every_rank(lambda: single_files.verify_if_there(folder / VERLS_LOADER))
    has_optimizer = any(part.has_optimizer for part in verified)
    flaws = tuple(flaw for part in verified for flaw in part.map_flaws)
    return Health(WHOLE, "", has_optimizer, tuple(found.notes), flaws)


def _verify(folder: Path, team: Team, quick: bool) -> Health:
    """Raises unless it is whole."""
    if team.on_every_rank(lambda: single_files.is_legacy(folder)):
        team.on_every_rank(lambda: _verify_loop_files(folder))
        return Health(WHOLE, "", single_files.verify_legacy(folder, team, quick))
    checkpoint = team.on_every_rank(lambda: _open(folder))
    has_optimizer = team.on_every_rank(lambda: _verify_outline(checkpoint))
    if not quick:
        _verify_bytes(checkpoint, team)
        _verify_manifest(folder, team)
    flaw = team.on_every_rank(lambda: usable_maps(checkpoint)).flaw
    flaws = (f"{flaw}. So {folder.name} resumes only on the layout that saved it.",) if flaw else ()
    return Health(WHOLE, "", has_optimizer, map_flaws=flaws)


def _open(folder: Path) -> Checkpoint:
    _require_known_format(folder)
    if plain := open_plain(folder):
        return plain
    try:
        return Checkpoint(folder)
    except Damaged as error:
        if not (stored := CheckedFolder(folder)).sidecar:
            raise
        check_config(folder)
        stored.read(INDEX)  # It is as it was saved, so it is only beyond our reader.
        raise CheckpointFixError(f"{folder} cannot be verified: {error}") from None


def _require_known_format(folder: Path) -> None:
    try:
        require_torch_dist(folder)
    except OtherFormat:
        _verify_loop_files(folder)
        raise
    except CheckpointFixError as error:
        if type(error) is not CheckpointFixError or os.path.lexists(folder / CONFIG):
            raise
        names = set(os.listdir(folder)) - {TRAIN_STATE, RUN_CONFIG, MANIFEST}
        if all(name.startswith(TEMPORARY) or is_sidecar(name) for name in names):
            raise Damaged(f"{folder} is an unfinished save: it holds no weights") from None
        raise OtherFormat(f"{folder} is in no format that we know") from None


def _verify_outline(checkpoint: Checkpoint) -> bool | None:
    folder = checkpoint.folder
    ends = furthest_ends((item.file, item.start + item.length) for item in checkpoint.items)
    for name, end in ends.items():
        checkpoint.file(name)  # Compares it with the sidecar.
        check_file(folder / name, end)
    checkpoint.open(checkpoint.common).archive.verify()
    _verify_loop_files(folder)
    if missing := [name for name in read_manifest(folder) if not (folder / name).exists()]:
        _blame_manifest(folder, missing[0])
    has_state = any(map(keys.is_optimizer, (*checkpoint.tensors, *checkpoint.objects)))
    absent = absent_loop_files(Location(folder))
    if has_state and not absent:
        return True
    common = _common_state(checkpoint)
    if absent and is_from_bridge(common):
        raise Damaged(f"{absent[0]} is missing")
    return has_state or any("param_groups" in path for path in common)


def _common_state(checkpoint: Checkpoint) -> Leaves:
    """Its checksums are right, so a pickle that is beyond our reader is no damage."""

    def read(item: Item) -> Leaves:
        return checkpoint.contents(item, checkpoint.open(item).archive).leaves

    try:
        return isolated(read, checkpoint.common)
    except Damaged as error:
        raise CheckpointFixError(f"{checkpoint.folder} cannot be verified: {error}") from None


def _verify_loop_files(folder: Path) -> None:
    single_files.verify_if_there(folder / TRAIN_STATE)
    if damage := read_run_config(folder)[1]:
        raise Damaged(damage)


def _verify_bytes(checkpoint: Checkpoint, team: Team) -> None:
    pickled = set(checkpoint.pickled_items)

    def verify(item: Item) -> None:
        if item in pickled:
            checkpoint.open(item).archive.verify()
        else:
            _verify_chunk(checkpoint.open_chunk(item))

    team.map(f"Verifying {checkpoint.folder.name}", verify, checkpoint.items, lambda i: i.length)


def _verify_chunk(opened: OpenedChunk) -> None:
    """With plain reads, since a read error in a mapped file could not be told from a crash."""
    archive, name, crc = opened.archive, opened.view.record, 0
    archive.verify(archive.records.keys() - {"data.pkl", name})
    start = archive.position_of(name)
    end = start + archive.size_of(name)
    while start < end and (block := os.pread(opened.descriptor, min(_BLOCK, end - start), start)):
        start, crc = start + len(block), zlib_ng.crc32(block, crc)
    archive.check_crc(name, crc)


def _verify_manifest(folder: Path, team: Team) -> None:
    manifest = team.on_every_rank(lambda: read_manifest(folder))
    paths = [folder / name for name in manifest]
    digests = team.map(f"Checking {MANIFEST}", sha256_of, paths, lambda p: p.stat().st_size)
    for name, digest in zip(manifest, digests, strict=True):
        if digest != manifest[name]:
            team.on_every_rank(functools.partial(_blame_manifest, folder, name))


def _blame_manifest(folder: Path, name: str) -> NoReturn:
    """Only a manifest that has this save's index is surely not left from an older one."""
    problem = f"{folder / name} is missing, or differs from what {MANIFEST} records"
    if read_manifest(folder).get(INDEX) == sha256_of(folder / INDEX):
        raise Damaged(problem)
    raise CheckpointFixError(f"{problem}. If that is left from an older save, remove it")


def _raise(error: OSError) -> NoReturn:
    raise error
