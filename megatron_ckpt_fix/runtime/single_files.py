"""Files that stand alone: the legacy format's, the loops' train state, and the plan cache."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .archive import Archive
from .errors import CheckpointFixError
from .layout import AnyPath, is_local
from .neighbours import naming_alternative
from .pickle_scan import OLD_FORMAT
from .stored import open_file
from .trust import opted_out, refusal, untrusted
from .unpickling import extra_states, load_archive, load_pickle, names_in_extra_state


def read_torch_file(path: AnyPath, to_cpu: bool = True) -> Any:
    with open_file(Path(path)) as file:
        if file.read(len(OLD_FORMAT)) == OLD_FORMAT:  # It has no checksums.
            return torch.load(path, "cpu" if to_cpu else None, weights_only=not opted_out())
        state = load_archive(Archive(file, os.fstat(file.fileno()).st_size), to_cpu)
    if names := untrusted(names_in_extra_state(extra_states(state))):
        raise refusal(path, names)
    return state


def read_train_state_file(path: AnyPath, read_remote: Callable[..., Any] = torch.load) -> Any:
    if not is_local(path):
        return read_remote(path, map_location="cpu", weights_only=True)
    folder = Path(os.path.abspath(path)).parent
    is_tracker = Path(path).name.startswith("latest_")
    with naming_alternative(folder if is_tracker else folder.parent, folder):
        return read_torch_file(path)


def read_plan_cache(file: Any) -> Any:
    try:
        return load_pickle(file.read(), file.name)
    except CheckpointFixError:
        raise
    except Exception as error:  # A garbled pickle can raise anything.
        raise CheckpointFixError(f"{file.name} is damaged ({error!r}): create it again") from error
