"""Verifies files that no index lists: the legacy format's, and those beside a checkpoint."""

import json
import os
import re
from pathlib import Path

from ...runtime.disk.checked_files import open_file
from ...runtime.disk.index import check_file
from ...runtime.disk.pytorch_format import safetensors_header
from ...runtime.disk.torch_zip import is_old_format, whole_archive
from ...runtime.errors import CheckpointFixError, Damaged
from ...runtime.paths import CONFIG
from ..reader.checkpoint import read_contents
from ..reader.facts import is_number
from ..reader.locate import OtherFormat
from ..workers import Team

_RANK = re.compile(r"mp_rank_[0-9]+(_[0-9]+)*")
_MODEL, _OPTIMIZER = "model_optim_rng.pt", "distrib_optim.pt"
_AXES = ("tensor", "pipeline", "expert")


def is_legacy(folder: Path) -> bool:
    return not (folder / CONFIG).exists() and bool(_ranks(folder))


def verify_if_there(path: Path) -> None:
    if os.path.lexists(path):
        _verify(path, quick=False)


def check_safetensors(path: Path) -> None:
    """It has no checksums, but its header tells its size."""
    if not path.exists():
        raise CheckpointFixError(f"{path} is a link to {os.readlink(path)}, which is not there")
    with open_file(path) as file:
        header = safetensors_header(file)
    try:
        entries = [each for name, each in json.loads(header[8:]).items() if name != "__metadata__"]
        end = max((int(each["data_offsets"][1]) for each in entries), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise Damaged(f"{path} is damaged: its header is garbled") from None
    check_file(path, len(header) + end)


def verify_legacy(folder: Path, team: Team, quick: bool) -> bool:
    """Tells whether it has an optimizer."""
    ranks = team.on_every_rank(lambda: _ranks(folder))
    files = team.on_every_rank(lambda: [file for rank in ranks for file in _files_of(rank)])
    team.map(f"Verifying {folder.name}", lambda file: _verify(file, quick), files)
    return any(team.map("Reading settings", lambda rank: _check_rank(rank, len(ranks)), ranks))


def _ranks(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if _RANK.fullmatch(name)]


def _files_of(rank: Path) -> list[Path]:
    files = [
        path for path in sorted(rank.iterdir()) if path.suffix == ".pt" and path.name[0] != "."
    ]
    if broken := next((path for path in files if not path.exists()), None):
        raise CheckpointFixError(f"{broken} is a link to {os.readlink(broken)}, which is not there")
    if rank / _MODEL in files:
        return files
    if any(path.name != _OPTIMIZER for path in files):
        raise OtherFormat(f"{rank.parent} is in no format that we know")
    raise Damaged(f"{rank / _MODEL} is missing")


def _verify(path: Path, quick: bool) -> None:
    with open_file(path) as file:
        if is_old_format(file):
            raise OtherFormat(f"{path} is in torch's old format, which has no checksums")
        whole_archive(file).verify(["data.pkl"] if quick else None)


def _check_rank(rank: Path, count: int) -> bool:
    """No index lists the files, so the saved arguments must tell which are missing."""
    with open_file(rank / _MODEL) as file:
        try:
            state = read_contents(whole_archive(file)).leaves
        except Damaged as error:  # Its checksum is right, so it is only beyond our reader.
            raise CheckpointFixError(f"{rank.parent} cannot be verified: {error}") from None
    sizes = (state.get(("args", f"{axis}_model_parallel_size")) for axis in _AXES)
    tensor, pipeline, expert = (size if is_number(size) else 1 for size in sizes)
    if count < (least := max(tensor, expert) * pipeline):
        raise Damaged(f"{rank.parent} is incomplete: it has {count} of {least} ranks' folders")
    has_optimizer = any(path[:1] == ("optimizer",) and path[1:] for path in state)
    is_apart = has_optimizer and state.get(("args", "use_distributed_optimizer")) is True
    if is_apart and expert == 1 and not (rank / _OPTIMIZER).exists():
        raise Damaged(f"{rank / _OPTIMIZER} is missing")
    return has_optimizer
