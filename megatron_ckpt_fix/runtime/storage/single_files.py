"""Files that stand alone: the legacy format's, the loops' train state, and the plan cache."""

import contextlib
import errno
import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import report
from ..disk.saves import is_trackable
from ..disk.torch_zip import Archive, is_old_format, whole_archive
from ..errors import CheckpointFixError, Damaged, way_to_stock
from ..paths import AnyPath, is_local
from .last_good import naming_alternative
from .safe_pickle.old_format import load_old_format
from .safe_pickle.trust import Untrusted, refusal, untrusted
from .safe_pickle.unpickling import (
    Garbled,
    extra_states,
    load_archive,
    load_pickle,
    names_in_extra_state,
)

_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError


class Missing(Damaged, FileNotFoundError):
    """Also of the type that `torch.load` raises."""

    __str__ = BaseException.__str__  # OSError's would drop the text once it has a file name.


def read_torch_file(path: Any, to_cpu: bool = True) -> Any:
    """Takes a path or an open file, as `torch.load` does.

    Only the model's file holds arguments, and that is the one which Megatron reads to the CPU.
    """
    with _naming_ancestor(path), _in_the_name_of("legacy-files-read-unchecked", path):
        return _read(path, to_cpu, placeholders=to_cpu)


def read_legacy_checkpoint(path: AnyPath, is_preview: bool) -> Any:
    """Before a load, Megatron-LM may read rank 0's file just for its format or arguments."""
    timer = report.Timer("load", "torch")
    state = read_torch_file(path)
    if not is_preview:
        timer.finish(os.path.dirname(os.path.dirname(path)))
    return state


def read_train_state_file(path: AnyPath, read_remote: Callable[..., Any] = torch.load) -> Any:
    if not is_local(path):
        return read_remote(path, map_location="cpu", weights_only=True)
    folder = Path(os.path.abspath(path)).parent
    is_tracker = Path(path).name.startswith("latest_")
    home, refused = (folder, None) if is_tracker else (folder.parent, folder)
    with (
        naming_alternative(home, refused, fix=None),
        _in_the_name_of("train-state-read-unchecked", path),
    ):
        return _read(path, to_cpu=True, placeholders=False)


def read_plan_cache(file: Any) -> Any:
    with _in_the_name_of("plan-cache-read-unchecked", file):
        try:
            return load_pickle(file.read(), _name_of(file))
        except Garbled as error:
            raise Garbled(f"{error}: create it again") from error.__cause__


def _naming_ancestor(source: Any) -> contextlib.AbstractContextManager[None]:
    """For a file such as `iter_0000100/mp_rank_00/model_optim_rng.pt`."""
    folder = Path(os.path.abspath(_name_of(source))).parent.parent
    if not is_trackable(folder.name):
        return contextlib.nullcontext()
    return naming_alternative(folder.parent, folder, fix=None)


def _read(source: Any, to_cpu: bool, placeholders: bool) -> Any:
    with _opened(source) as file:
        if is_old_format(file):
            state = load_old_format(file, _name_of(source), to_cpu, placeholders)
        else:
            state = load_archive(
                _archive(file, _name_of(source)), to_cpu, placeholders=placeholders
            )
    if names := untrusted(names_in_extra_state(extra_states(state))):
        raise refusal(_name_of(source), names)
    return state


def _opened(source: Any) -> contextlib.AbstractContextManager[Any]:
    if not isinstance(source, str | os.PathLike):
        return contextlib.nullcontext(
            source if hasattr(source, "readinto") else io.BytesIO(source.read())
        )
    if Path(source).is_fifo():  # Opening it would wait for ever.
        raise Damaged(f"{source} is not a file")
    return open(source, "rb")


def _archive(file: Any, name: str) -> Archive:
    try:
        archive = whole_archive(file, name)
        archive.size_of("data.pkl")
    except Damaged:
        if not (repacked := _repacked(file)):
            raise
        archive = whole_archive(repacked, name)
    return archive


def _repacked(file: Any) -> io.BytesIO | None:
    """torch also reads a zip that another tool has compressed or given a comment."""
    repacked = io.BytesIO()
    # If it is not such a zip, or fails its CRCs, the caller reports the damage that it met.
    with (
        contextlib.suppress(*_ZIP_ERRORS),
        zipfile.ZipFile(file) as packed,
        zipfile.ZipFile(repacked, "w") as plain,
    ):
        if packed.comment or any(each.compress_type for each in packed.infolist()):
            for name in packed.namelist():
                plain.writestr(name, packed.read(name))
            return repacked
    return None


@contextlib.contextmanager
def _in_the_name_of(fix: str, source: Any) -> Iterator[None]:
    """A refusal names the fix to disable, and is of the type that stock raises."""
    try:
        yield
    except Untrusted as error:
        raise refusal(_name_of(source), error.names, fix) from error.__cause__
    except FileNotFoundError as error:
        missing = Missing(f"{error.filename} is missing")
        missing.errno, missing.strerror = errno.ENOENT, error.strerror
        missing.filename = error.filename
        raise missing from None
    except CheckpointFixError as error:
        kind = Garbled if isinstance(error, Damaged) else type(error)
        raise kind(f"{error}. {way_to_stock(fix)}") from error.__cause__


def _name_of(source: Any) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(os.fspath(source) if is_path else getattr(source, "name", "a file in memory"))
