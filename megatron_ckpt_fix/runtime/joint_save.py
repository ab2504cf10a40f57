"""Lets the fixes that take part in one save share their collectives.

The fix that stages the save announces it. The others then ask their questions in its one
all-reduce, and hand in their parcels and errors for its commit. Any fix may be applied alone, so
where no save is announced, each function here does its work at once.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .collectives import (
    all_reduce_highest,
    broadcast_from_rank_0,
    failing_together,
    for_others,
    rank,
)
from .errors import CheckpointFixError
from .garbage import collector_paused
from .parcels import Delivery, Parcel, reduce_to_rank_0
from .paths import AnyPath

Answer = Callable[[int, int], None]  # Takes the lowest and the highest number of all ranks.
Receiver = Callable[[list[Delivery]], Any]


class Ending:
    """What the ranks bring to rank 0 when they have written their files."""

    def __init__(self) -> None:
        self._parts: list[tuple[Sequence[Parcel], Receiver]] = []
        self._error: Exception | None = None
        self.is_holding = False  # Whether an error that is raised now waits for `finish`.

    def send(self, parcels: Sequence[Parcel], receive: Receiver) -> None:
        """Every rank must call it. Rank 0 calls `receive`, unless some rank has failed."""
        self._parts.append((parcels, receive))

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[None]:
        """The first one is raised by `finish`, on every rank. The block holds no collective."""
        self.is_holding = True
        try:
            yield
        except Exception as error:
            self._error = self._error or error
        finally:
            self.is_holding = False

    @collector_paused()
    def finish(self, afterwards: Callable[[], None] = lambda: None) -> Any:
        """Every rank must call it, and gets what the last receiver returns.

        Rank 0 calls `afterwards` in any case, while the others still wait for it.
        """
        error, parts = self._error, self._parts
        self._error, self._parts = None, []
        failure = Parcel.of(error and _sendable(error))
        deliveries = reduce_to_rank_0([failure, *(each for sent, _ in parts for each in sent)])

        def receive_all() -> tuple[Exception | None, Any]:
            nonlocal error
            result = None
            try:
                if failures := [each for each in deliveries.pop(0).distinct_values() if each]:
                    return failures[0], None
                for sent, receive in parts:
                    result = receive([deliveries.pop(0) for _ in sent])
            except Exception as failure:
                error = failure
                return _sendable(failure), None
            finally:
                afterwards()
            return None, result

        first, result = broadcast_from_rank_0(receive_all)
        if first:
            raise error or first
        return result


class JointSave:
    def __init__(self, checkpoint: AnyPath, shares_ending: bool) -> None:
        self.folder = checkpoint  # Where the shards are written.
        self.staging: Path | None = None  # Where files wait for the commit.
        self.ending, self.shares_ending = Ending(), shares_ending
        self.separation_hint = ""  # The writer puts it before the names of some shards.
        self.written: list[str] = []  # The files that this rank has added beside its shards.
        self.written_by_all: list[str] = []
        self.listed: Any = None  # On rank 0: what the writer has made the index of.
        self.when_over: Callable[[], object] = lambda: None  # Also if it has failed.
        self.ends: dict[str, int] | None = None  # Of this rank's shards, as the writer has them.
        self._questions: list[tuple[int, Answer]] = []
        self._waiting: list[Callable[[AnyPath], None]] = []

    def announce(self) -> None:
        global _announced
        _announced = self

    def all_reduce_questions(self, news: int) -> tuple[int, Callable[[], None]]:
        """Gives the highest `news`, and what to call once the folder is settled."""
        withdraw()
        asked = [each for number, _ in self._questions for each in (-number, number)]
        news, *found = all_reduce_highest(news, *asked)

        def answer() -> None:
            for number, (_, then) in enumerate(self._questions):
                then(-found[2 * number], found[2 * number + 1])
            for call in self._waiting:
                call(self.folder)
            self._questions, self._waiting = [], []

        return news, answer

    def open(self, folder: AnyPath, staging: Path) -> None:
        self.folder, self.staging = folder, staging
        _open[_key(folder)] = self

    @property
    def is_open(self) -> bool:
        return writing_to(self.folder) is self

    def close(self) -> None:
        if self.is_open:
            del _open[_key(self.folder)]


_announced: JointSave | None = None  # Until it has begun.
_open: "weakref.WeakValueDictionary[str, JointSave]" = weakref.WeakValueDictionary()


def withdraw() -> bool:
    """Whether a save had been announced, and had not begun."""
    global _announced
    was_announced, _announced = _announced is not None, None
    return was_announced


def writing_to(folder: object) -> JointSave | None:
    return _open.get(_key(folder))


def staging_of(folder: AnyPath) -> AnyPath:
    """For a file that must not be seen before the commit."""
    save = writing_to(folder)
    return str(save.staging) if save and save.staging and save.staging.is_dir() else folder


def note_written(folder: AnyPath, names: Iterable[str], by_all: Iterable[str] = ()) -> None:
    """For files beside this rank's shards, which it is to sync and move itself.

    Rank 0 removes those `by_all` ranks if the save fails. It knows shards and sidecars by name.
    """
    if save := writing_to(folder):
        save.written += names
        save.written_by_all += by_all if rank() == 0 else ()


def all_reduce_and_ask(number: int, then: Answer) -> None:
    """Every rank calls `then`, at the latest before anything is written. It may communicate."""
    if _announced:
        _announced._questions.append((number, then))
    else:
        negative, highest = all_reduce_highest(-number, number)
        then(-negative, highest)


def with_folder(checkpoint: AnyPath, call: Callable[[AnyPath], None]) -> None:
    """Calls back with the folder that the shards go to, as soon as that is known."""
    if _announced and _announced.folder == checkpoint:
        _announced._waiting.append(call)
    else:
        call(checkpoint)


def shared_ending(folder: object) -> Ending | None:
    save = writing_to(folder)
    return save.ending if save and save.shares_ending else None


@contextlib.contextmanager
def ending_of(folder: object) -> Iterator[Ending]:
    """Every rank must enter it. Without a commit to wait for, it is finished with the block."""
    shared = shared_ending(folder)
    ending = shared or Ending()
    yield ending
    if not shared:
        ending.finish()


def failing_by_the_commit(folder: object) -> contextlib.AbstractContextManager[None]:
    """As `failing_together`, but it needs no collective of its own if a commit follows."""
    ending = shared_ending(folder)
    return ending.holding_errors() if ending else failing_together()


def _sendable(error: Exception) -> Exception:
    """Our own errors say where they arose, and can be pickled."""
    return error if isinstance(error, CheckpointFixError) else for_others(error)


def _key(folder: object) -> str:
    return os.path.normpath(str(folder))
