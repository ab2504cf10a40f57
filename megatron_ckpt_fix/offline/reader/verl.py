"""Which of verl's `dist_ckpt` folders must hold a checkpoint. It also makes those it never uses."""

import json
from pathlib import Path

from ...runtime.disk.unfinished import names_in_folder
from ...runtime.paths import CONFIG, INDEX
from .. import limits

_CONTENTS = "ckpt_contents.json"  # Beside `model`, `optimizer` and `extra`, and written last.
PART = "dist_ckpt"


def missing_parts(folder: Path) -> dict[str, str]:
    """What is wrong, by path, as far as this folder shows it."""
    if folder.name == PART and not (folder.parent.parent / _CONTENTS).exists():
        return {str(folder): f"{folder} holds no checkpoint, and no {_CONTENTS} says it is unused"}
    path, model = folder / _CONTENTS, folder / "model" / PART
    # Megatron-FSDP lists every part, but puts them all into the model's folder.
    if not path.is_file() or ((model / INDEX).exists() and not (model / CONFIG).exists()):
        return {}
    limits.check_file_size(path, limits.TEXT_BYTES)
    try:
        entries = json.loads(path.read_bytes())["contents"].values()
        parts = [folder / e["path"] for e in entries if e["format"] == "megatron_dist_checkpoint"]
        lacking = [part for part in parts if not names_in_folder(part)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return {str(path): f"{path} is damaged ({error!r})"}
    return {str(part): f"{path} lists {part}, which is missing or empty" for part in lacking}
