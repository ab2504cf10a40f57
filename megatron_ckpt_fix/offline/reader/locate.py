"""From the path that a user gave to one `torch_dist` checkpoint's folder."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from ...runtime.disk.journal import read_journal
from ...runtime.disk.pytorch_format import read_manifest
from ...runtime.disk.tracker import parse_tracker
from ...runtime.disk.unfinished import was_begun
from ...runtime.errors import CheckpointFixError, Damaged
from ...runtime.paths import (
    COMMON,
    CONFIG,
    INDEX,
    LATEST_TRAIN_STATE,
    MANIFEST,
    SIDECAR,
    TRACKER,
    is_local,
)
from .. import limits
from ..workers import isolated
from .checkpoint import read_small_file

_ITERATION = re.compile(r"iter_([0-9]+)")
_WHAT_IS_READ = (
    ". Only Megatron's `torch_dist` format is read, and what `megatron_ckpt_fix.pytorch` saves"
)
_OTHER_FORMATS = {
    r".*_model_states\.pt": "a DeepSpeed checkpoint",
    r"mp_rank_.*|model_optim_rng\.pt": "a checkpoint in Megatron's legacy `torch` format",
    re.escape(INDEX): "a checkpoint of plain torch.distributed.checkpoint, such as `fsdp_dtensor`",
    r".*\.safetensors|pytorch_model.*\.bin": "a Hugging Face model",
}


class Interrupted(Damaged):
    """The save counts, but its files are not all in place."""


class OtherFormat(CheckpointFixError):
    """Whole, as far as we know, but not ours to read."""

    @property
    def description(self) -> str:
        return str(self).removesuffix(_WHAT_IS_READ)


class Location(NamedTuple):
    folder: Path
    parent: Path | None = None  # The folder of the trackers, if that was given.
    name: str = ""  # What they call it, which a link may hide.
    notes: tuple[str, ...] = ()


def locate(given: str) -> Location:
    """Does not look inside the checkpoint: `require_torch_dist` does."""
    if not is_local(given):
        raise CheckpointFixError(f"{given!r} is not a path on a file system")
    path = Path(os.path.realpath(given))
    if not path.is_dir():
        state = "is a file: give the checkpoint's folder" if path.exists() else "does not exist"
        raise CheckpointFixError(f"{given} {state}")
    chosen = {} if (path / CONFIG).exists() else tracked_names(path)
    if not chosen:
        return Location(path, name=Path(os.path.abspath(given)).name)
    tracker, name = next(iter(chosen.items()))
    if not ((path / name).is_dir() and os.listdir(path / name)):
        raise Damaged(f"{path / tracker} names {name}, which is missing or empty")
    notes = tuple(
        f"{tracker} names {name}, which was used here, but {other} names {their}. Megatron-LM up "
        f"to 0.20.1 would load {their}."
        for other, their in chosen.items()
        if their != name
    )
    return Location(Path(os.path.realpath(path / name)), path, name, notes)


def require_torch_dist(folder: Path) -> None:
    for name in (CONFIG, SIDECAR, MANIFEST):
        limits.check_file_size(folder / name, limits.TEXT_BYTES)
        if (folder / name).exists() and not (folder / name).is_file():
            raise Damaged(f"{folder / name} is not a file")
    if not (folder / CONFIG).exists():
        raise _without_config(folder)
    if journal := read_journal(folder):
        if not (folder / journal.staging / CONFIG).exists():
            raise Damaged(f"{folder / journal.staging} is missing, and held a part of the save")
        raise Interrupted(f"a save to {folder} was interrupted while its files were moved")
    if read_manifest(folder):
        return
    backend = "torch_dist"
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # Reported later.
        backend = json.loads((folder / CONFIG).read_bytes())["sharded_backend"]
    if backend == "zarr" or (backend != "torch_dist" and not (folder / INDEX).exists()):
        raise _other_format(folder, f"a checkpoint in Megatron's {str(backend)[:40]!r} format")


def iteration_in(name: str) -> int | None:
    found = _ITERATION.fullmatch(name)
    return int(found[1]) if found else None


def is_iteration(name: str) -> bool:
    return name == "release" or iteration_in(name) is not None


def tracked_names(parent: Path) -> dict[str, str]:
    """The folder that each tracker names. The first is the one that the loops prefer."""
    found = {}
    if (parent / LATEST_TRAIN_STATE).exists():
        step = read_step(parent / LATEST_TRAIN_STATE)
        found[LATEST_TRAIN_STATE] = "release" if step == "release" else f"iter_{step:07}"
    if (parent / TRACKER).is_file():
        limits.check_file_size(parent / TRACKER, limits.TEXT_BYTES)
        text = parse_tracker(parent / TRACKER)
        found[TRACKER] = text if text == "release" else f"iter_{int(text):07}"
    return found


def read_step(path: Path) -> int | str:
    """The iteration in a train state's file, or "release"."""
    state = isolated(read_small_file, path)
    if state.get(("release",)) is True:
        return "release"
    step = state.get(("step",))
    if not isinstance(step, int) or not 0 <= step < 2**63:
        raise Damaged(f"{path} is damaged: it holds no step")
    return step


def _without_config(folder: Path) -> CheckpointFixError:
    names = sorted(os.listdir(folder))
    limits.check_file_size(folder / INDEX, limits.INDEX_BYTES)
    if names == [COMMON] and _is_beside_safetensors(folder):
        return _other_format(folder, "only the arguments of a model that was saved as safetensors")
    if names and was_begun(folder):
        return Damaged(f"{folder} is an unfinished save: {folder / CONFIG} is missing")
    for pattern, kind in _OTHER_FORMATS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return _other_format(folder, kind)
    if any(iteration_in(name) is not None for name in names):  # The highest may be abandoned.
        return CheckpointFixError(
            f"{folder} holds iterations, but no {TRACKER}. `megatron-ckpt-fix list` shows them, "
            "`check --all` checks them, and `rollback` writes the tracker anew"
        )
    inside = [name for name in names if os.path.exists(folder / name / CONFIG)]
    advice = f". Give a folder in it, such as {folder / inside[-1]}" if inside else ""
    return CheckpointFixError(
        f"{folder} is not a checkpoint: it has neither {CONFIG} nor {TRACKER}{advice}"
    )


def _other_format(folder: Path, kind: str) -> CheckpointFixError:
    return OtherFormat(f"{folder} is {kind}{_WHAT_IS_READ}")


def _is_beside_safetensors(folder: Path) -> bool:
    """ms-swift writes only common.pt if it saves the weights as safetensors, and no optimizer."""
    try:
        common = isolated(read_small_file, folder / COMMON)
    except Damaged:
        return False
    return all(common.get(("args", name)) is True for name in ("save_safetensors", "no_save_optim"))
