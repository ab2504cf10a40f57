"""What the steps of a loop's load need to know of the recovery around it."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..collectives import failing_together
from ..disk.saves import Save
from ..paths import AnyPath, is_local
from .open_run import real


class Attempt:
    def __init__(self, homes: list[Path]) -> None:
        self.homes = homes
        self.chosen: Save | None = None  # In place of whatever the trackers name.
        self.skips_local = False
        # Set by an error that every rank has, so that they can all go on together.
        self.has_failed, self.has_failed_locally = False, False

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        self.has_failed = self.has_failed_locally = False
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def failing_together(self, is_local_file: bool = False) -> Iterator[None]:
        try:
            with failing_together():
                yield
        except Exception:
            self.has_failed, self.has_failed_locally = True, is_local_file
            raise


_current: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("attempt", default=None)


def current() -> Attempt | None:
    return _current.get()


def is_recovered(home: AnyPath | None) -> bool:
    """Whether a recovery has made its choice, so that the trackers there do not count."""
    attempt = current()
    return bool(home and attempt and attempt.chosen and _is_home(attempt, home))


def recovered_iteration() -> int:
    attempt = current()
    return (attempt.chosen.iteration or 0) if attempt and attempt.chosen else -1


def as_recovered(
    load: AnyPath | None, found: tuple[int, bool, int, Any], options: Any, context: Any
) -> tuple[int, bool, int, Any]:
    """Takes and gives the iteration, `release`, and the non-persistent iteration and folder."""
    attempt = current()
    if not (attempt and load and _is_home(attempt, load)):
        return found
    iteration, release, non_persistent, folder = found
    if attempt.skips_local:
        non_persistent = -1
        # A cache, for which the manager would refuse to save earlier steps.
        context["local_checkpoint_manager"].latest_iteration = -1
    if not attempt.chosen:
        return iteration, release, non_persistent, folder
    iteration, home = recovered_iteration(), attempt.chosen.folder.parent
    if home != real(load):
        return iteration, False, iteration, str(home)
    is_global = options.non_persistent_ckpt_type == "global"
    return iteration, False, -1 if is_global else non_persistent, folder


def _is_home(attempt: Attempt, folder: AnyPath) -> bool:
    return is_local(folder) and real(folder) in attempt.homes
