"""Removes the staging folders of saves that will never be committed."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ..collectives import rank
from ..disk.journal import read_journal
from ..errors import CheckpointFixError
from ..paths import STAGING, AnyPath


@contextlib.contextmanager
def discarding_on_error(folder: AnyPath) -> Iterator[None]:
    """For the steps before the commit. Only a staging folder of ours is touched."""
    try:
        yield
    except BaseException:  # torch's CheckpointException is not an Exception.
        staging = Path(str(folder))
        if staging.name.startswith(STAGING):
            # Each rank its own, since the launcher may end rank 0 as soon as another has exited.
            with contextlib.suppress(OSError):
                for number in itertools.count():
                    (staging / f"__{rank()}_{number}.distcp").unlink()
            if rank() == 0:
                shutil.rmtree(staging, ignore_errors=True)
        raise


def clear_leftovers(folder: Path, in_use: Collection[str]) -> None:
    """What cannot be removed only takes space, and must not cost the new checkpoint."""
    try:
        names, interrupted = set(os.listdir(folder)), read_journal(folder)
    except (OSError, CheckpointFixError):  # Then any of them may be a part of the checkpoint.
        return
    for name in names.difference(in_use, [interrupted.staging] if interrupted else []):
        if name.startswith(STAGING):
            shutil.rmtree(folder / name, ignore_errors=True)
