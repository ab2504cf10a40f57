"""`model.safetensors`. The format has no checksums, so ours go into its header."""

import json
import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..runtime import collectives
from ..runtime.disk.pytorch_format import CHECKSUMS
from ..runtime.errors import Damaged
from ._shards import checksum


def write_weights(path: Path, weights: dict[str, torch.Tensor]) -> None:
    """A tied weight is stored under each of its names, as a copy: safetensors refuses sharing."""
    separate, storages = {}, set()
    for name, tensor in weights.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    checksums = json.dumps({name: checksum(tensor) for name, tensor in separate.items()})
    path.touch()
    mode = path.stat().st_mode
    save_file(separate, path, {"format": "pt", CHECKSUMS: checksums})
    os.chmod(path, mode)  # Some releases leave it readable by its owner alone.


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """Mapped from the file. The ranks share the work of checking it."""
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksums = json.loads((file.metadata() or {}).get(CHECKSUMS, "{}"))
    except (SafetensorError, ValueError) as error:
        raise Damaged(f"{path} is damaged ({error})") from None
    for name in sorted(checksums.keys() & weights.keys())[collectives.rank() :: collectives.size()]:
        if checksum(weights[name]) != checksums[name]:
            raise Damaged(f"{path} is damaged: {name!r} fails its CRC-32")
    return weights
