"""When a checkpoint is refused, names the last good one beside it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..disk.unfinished import was_begun
from ..errors import CheckpointFixError, Damaged, megatrons_error, typed_like, way_to_stock
from ..paths import CONFIG, AnyPath, is_local
from .indexed_folder import IndexedFolder

_BUDGET = 256 << 20  # Every failing rank may read this much before it reports.


@contextlib.contextmanager
def naming_alternative(
    parent: Path, refused: Path | None = None, fix: str | None = "all"
) -> Iterator[None]:
    """`fix` is the one that refuses, or None where there is no stock to go back to."""
    try:
        yield
    except Damaged as error:
        text = ". ".join(
            [str(error), *([way_to_stock(fix)] if fix else ()), _advice(parent, refused)]
        )
        raise typed_like(CheckpointFixError(text), error) from error.__cause__


def _advice(parent: Path, refused: Path | None) -> str:
    for folder in _newest_first(parent):
        if folder == refused:
            continue
        with contextlib.suppress(CheckpointFixError, OSError):  # Then that one is no use either.
            if IndexedFolder(folder).verify(_BUDGET):
                return f"The newest whole checkpoint beside it is {folder}"
            return f"The newest checkpoint beside it whose files have their full size is {folder}"
    return "No whole torch_dist checkpoint was found beside it: restore it from a backup"


def _newest_first(parent: Path) -> list[Path]:
    """By the number in the name, since a copy gets new times."""
    found = []
    with contextlib.suppress(OSError):
        for folder in parent.iterdir():
            with contextlib.suppress(OSError):
                number = re.search(r"\d+$", folder.name)
                written = (folder / CONFIG).stat().st_mtime
                found.append((int(number[0]) if number else -1, written, folder))
    return [folder for *_, folder in sorted(found, reverse=True)]


def refuse_unfinished(checkpoint: AnyPath) -> None:
    """Without metadata.json, the loops would take the folder for another format."""
    if not (is_local(checkpoint) and os.path.isdir(checkpoint)):
        return
    folder = Path(os.path.realpath(checkpoint))
    if not (folder / CONFIG).exists() and was_begun(folder):
        error = Damaged(
            f"{checkpoint} is not a distributed checkpoint. {folder} is an unfinished save: "
            f"{folder / CONFIG} is missing"
        )
        with naming_alternative(folder.parent, folder, "save-overwrites-in-place"):
            # The first is what a load raises, and the second what the loops do.
            raise typed_like(error, megatrons_error(), NotImplementedError)
