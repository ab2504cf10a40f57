"""The files that go along with a checkpoint: the run's config, and a tokenizer's or a model's."""

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..runtime import paths
from ..runtime.disk import pytorch_format
from ..runtime.errors import CheckpointFixError
from ..runtime.paths import AnyPath
from ._names import unwrapped

Files = AnyPath | Iterable[AnyPath]

_OF_TOKENIZER = re.compile(
    r"(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|spiece|sentencepiece"
    r"|(video_)?preprocessor_config|processor_config).*\.(json|txt|model|jinja)"
)
_OURS = {
    *(paths.CONFIG, paths.INDEX, paths.COMMON),
    *(
        pytorch_format.WEIGHTS,
        pytorch_format.SCHEDULER,
        pytorch_format.SCALER,
        pytorch_format.RUN_CONFIG,
    ),
    *pytorch_format.OPTIMIZER.values(),
}


def companions(
    model: torch.nn.Module, is_full: bool, config: Any, files: Files
) -> dict[str, Path | str]:
    """By name: a file to copy, or the text."""
    found: dict[str, Path | str] = {}
    for given in [files] if isinstance(files, str | os.PathLike) else files:
        for path in _files_at(Path(given).expanduser()):
            if is_reserved(path.name):
                raise CheckpointFixError(f"files: the checkpoint needs the name {path.name} itself")
            if found.setdefault(path.name, path) != path:
                raise CheckpointFixError(f"files: two of them are named {path.name}")
    describe = getattr(getattr(unwrapped(model), "config", None), "to_json_string", None)
    if is_full and describe:  # What `from_pretrained` needs beside the weights.
        found.setdefault("config.json", describe())
    if config is not None:
        found[pytorch_format.RUN_CONFIG] = json.dumps(config, indent=1, default=_as_json)
    return found


def is_reserved(name: str) -> bool:
    is_of_a_rank = re.fullmatch(r"rank\d+\.pt|.*\.distcp", name)
    return name in _OURS or paths.is_sidecar(name) or bool(is_of_a_rank)


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise CheckpointFixError(f"files: {path} does not exist")
    found = [file for file in sorted(path.iterdir()) if _OF_TOKENIZER.fullmatch(file.name)]
    if not found:
        raise CheckpointFixError(f"files: {path} holds no tokenizer's files: name each file")
    return found


def _as_json(value: Any) -> Any:
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, os.PathLike | torch.dtype | torch.device):
        return str(value)
    raise CheckpointFixError(f"config: JSON cannot hold a {type(value).__name__}")
