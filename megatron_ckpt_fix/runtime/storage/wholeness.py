"""Proves that a loop's checkpoint is whole, or that it is damaged, without loading it."""

import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from .. import collectives
from ..disk import run_config
from ..disk.checked_files import open_file
from ..disk.index import file_sizes
from ..disk.journal import finish_interrupted_save
from ..disk.presence import require_present
from ..disk.saves import Save
from ..disk.torch_zip import is_old_format, whole_archive
from ..disk.unfinished import was_begun
from ..errors import CheckpointFixError, Damaged, is_proven_damage
from ..paths import CONFIG, INDEX, MANIFEST, RUN_CONFIG, TRAIN_STATE
from .indexed_folder import IndexedFolder
from .open_run import read_step

_LEGACY_MODEL = "model_optim_rng.pt"


class Outline(NamedTuple):
    """What a quick look has found."""

    damage: str = ""
    has_optimizer: bool | None = None
    is_checked_by_load: bool = False  # Whether every rank hears of damage that the load meets.


def look_at(save: Save) -> Outline:
    """Reads the small files, and the sizes of the others. Raises what is no proof of damage."""
    try:
        return _outline(save)
    except Damaged as error:
        if not is_proven_damage(error):
            raise
        return Outline(str(error))


def all_gather_damage(save: Save) -> str:
    """Each rank reads its share of the files. Empty if all are whole."""
    damage = ""
    with collectives.failing_together():
        try:
            _verify_share(save.folder)
        except Damaged as error:
            if not is_proven_damage(error):
                raise
            damage = str(error)
    return next(iter(collectives.all_gather_nonempty(damage)), "")


def model_keys(save: Save) -> set[str]:
    """Those of its tensors, apart from the optimizer's."""
    entries = IndexedFolder(save.folder).index.state_dict_metadata.items()
    return {key for key, entry in entries if hasattr(entry, "chunks") and not _is_optimizer(key)}


def _outline(save: Save) -> Outline:
    folder = save.folder
    finish_interrupted_save(folder)
    require_present(save)
    _check_loop_files(save)
    has_optimizer = save.record.has_optimizer if save.record else None
    if ranks := sorted(folder.glob("mp_rank_*")):
        if lacking := next((each for each in ranks if not (each / _LEGACY_MODEL).exists()), None):
            raise Damaged(f"{lacking / _LEGACY_MODEL} is missing")
        return Outline("", has_optimizer)
    if not (folder / CONFIG).exists():
        if was_begun(folder):
            raise Damaged(f"{folder} is an unfinished save: {folder / CONFIG} is missing")
        if not (folder / INDEX).exists():
            raise CheckpointFixError(f"{folder} is in a format that cannot be verified")
    stored = IndexedFolder(folder)
    if (folder / CONFIG).exists():
        stored.verify(budget=0)
    has_optimizer = has_optimizer or any(map(_is_optimizer, stored.index.state_dict_metadata))
    # Megatron verifies a manifest by itself, and torch's own formats are loaded unchecked.
    return Outline(
        "", has_optimizer, (folder / CONFIG).exists() and not (folder / MANIFEST).exists()
    )


def _check_loop_files(save: Save) -> None:
    if (save.folder / TRAIN_STATE).exists():
        read_step(save.folder / TRAIN_STATE)
    path, yaml = save.folder / RUN_CONFIG, sys.modules.get("yaml")  # A loop that reads it has that.
    if yaml and path.exists():
        loader: Any = type("Loader", (yaml.SafeLoader,), {})
        loader.add_constructor(None, lambda loader, node: None)  # For tags that it does not know.
        try:
            text = path.read_bytes().decode()
            config = yaml.load(text, loader)
        except (yaml.YAMLError, ValueError) as error:
            raise Damaged(f"{path} is damaged: it is not YAML") from error
        run_config.require_whole(path, text, config)


def _verify_share(folder: Path) -> None:
    share = slice(collectives.rank(), None, collectives.size())
    if legacy := sorted(folder.glob("mp_rank_*/*.pt")):
        for path in legacy[share]:
            with open_file(path) as file:
                if not (is_old_format(file) or _is_repacked(path)):
                    whole_archive(file).verify()
        return
    stored = IndexedFolder(folder)
    mine, places = set(sorted(file_sizes(stored.index))[share]), stored.index.storage_data
    for _, archive in stored.items(k for k in places if str(places[k].relative_path) in mine):
        archive.verify()


def _is_repacked(path: Path) -> bool:
    """torch also reads a zip that another tool has compressed or given a comment."""
    try:
        with zipfile.ZipFile(path) as packed:
            is_other = packed.comment or any(each.compress_type for each in packed.infolist())
            return bool(is_other) and packed.testzip() is None
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def _is_optimizer(key: str) -> bool:
    return "optimizer" in key.split(".")[:3]
