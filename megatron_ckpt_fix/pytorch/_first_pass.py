"""The first pass over a `StatefulDataLoader` after a load.

A loader that was saved after an epoch's last batch has a *spent* pass, which yields nothing. A loop
that enters that epoch again needs the empty pass. One that begins with the next epoch would lose
that epoch to it. Which loop this is shows only when it asks for its batches.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any

from torch.utils.data import IterableDataset

from ..runtime import kinds, log

_NOTHING = object()
_EMPTY_PASS = (
    "the loader was saved after its epoch's last batch, so its first pass is empty. If the loop "
    "takes that for the next epoch, it loses that epoch"
)
_ADVICE = 'Save in the loop over the batches, with extra={"epoch": epoch}, and resume in that epoch'


def stop_watching(loader: Any) -> None:
    if watch := getattr(loader, "__dict__", {}).get("_ckpt_fix_first_pass"):
        watch.stop()


def _first_iter(loader: Any) -> Iterator[Any]:
    watch: FirstPass = loader._ckpt_fix_first_pass
    return watch.begin()


class FirstPass:
    """Steps in at the next `iter(loader)`, and leaves nothing behind on the loader."""

    def __init__(self, loader: Any, holders: list[Any], extra_has_epoch: bool) -> None:
        self._loader, self._restored = loader, loader._iterator
        self._holders, self._saved_epochs = holders, [each.epoch for each in holders]
        self._extra_has_epoch = extra_has_epoch
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._was_told = False  # Whether the loop has called `set_epoch` since the load.
        self._undo = contextlib.ExitStack()

    def watch(self) -> None:
        # `iter` looks at the class, so an attribute of the loader would not do.
        kind = type(self._loader)
        members = {"__iter__": _first_iter}
        self._loader.__class__ = type(kind.__name__, (kind,), members)
        self._loader._ckpt_fix_first_pass = self
        self._undo.callback(setattr, self._loader, "__class__", kind)
        self._undo.callback(delattr, self._loader, "_ckpt_fix_first_pass")
        for holder in self._holders:
            # Other loaders may send the dataset to their workers, so it stays as it is.
            is_free = "set_epoch" not in getattr(holder, "__dict__", ["set_epoch"])
            if is_free and holder is not self._loader.dataset:
                holder.set_epoch = functools.partial(self._note_epoch, holder.set_epoch)
                self._undo.callback(delattr, holder, "set_epoch")

    def stop(self) -> None:
        self._undo.close()

    def begin(self) -> Iterator[Any]:
        self.stop()
        if self._loader._iterator is not self._restored:  # The job has set another position since.
            return self._next_pass()
        has_moved_on = [each.epoch for each in self._holders] != self._saved_epochs
        if self._restored._finished:
            return self._after_a_finished_pass(has_moved_on)
        if has_moved_on:
            return self._in_another_epoch()
        if not self._is_stream and self._restored._num_yielded < length_hint(self._loader):
            return self._next_pass()
        # Such a loop most likely enters the saved epoch again, but nothing here proves that.
        knows_epoch = self._was_told or self._extra_has_epoch
        if_empty = self._note_empty_pass if knows_epoch else self._warn_of_empty_pass
        return _Pass(self._next_pass(), if_empty=if_empty)

    def _note_epoch(self, set_epoch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._was_told = True
        return set_epoch(*args, **kwargs)

    def _in_another_epoch(self) -> Iterator[Any]:
        """Lets the saved pass end in its own epoch, as it did in the run that was never stopped."""
        epochs = [each.epoch for each in self._holders]
        self._set_epochs(self._saved_epochs)
        batches = self._next_pass()
        batch = next(batches, _NOTHING)
        self._set_epochs(epochs)
        if batch is _NOTHING:
            return self._next_pass()
        self._warn(
            f"the loader was saved within epoch {self._saved_epochs[0]}, and the loop resumes in "
            f"epoch {epochs[0]}, so this pass yields only the rest of the saved one"
        )
        return _Pass(batches, first=batch)

    def _after_a_finished_pass(self, has_moved_on: bool) -> Iterator[Any]:
        """torchdata begins a new one, but its distributed sampler would skip to the saved place."""
        if self._was_told and not has_moved_on:  # The epoch may be the saved pass's, or the next.
            return _Pass(self._next_pass(), if_empty=self._warn_of_empty_pass)
        for holder in self._holders:
            if any(kind.__name__ == "StatefulDistributedSampler" for kind in type(holder).__mro__):
                holder.next_yielded = None
        return self._next_pass()

    def _next_pass(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def _set_epochs(self, epochs: list[int]) -> None:
        for holder, epoch in zip(self._holders, epochs, strict=True):
            holder.set_epoch(epoch)

    def _warn_of_empty_pass(self) -> None:
        # Never an error, since a loop that cycles over the loader is exact.
        log.log_warning(f"{_EMPTY_PASS}. {_ADVICE}", kinds.DATA)

    def _note_empty_pass(self) -> None:
        log.log_note(f"{_EMPTY_PASS}. A loop that enters the saved epoch again is exact")

    def _warn(self, problem: str) -> None:
        warn = log.log_warning if self._is_stream else log.warn  # Ranks' streams may differ.
        warn(f"{problem}. {_ADVICE}", kinds.DATA)


class _Pass:
    """Stands for the loader's iterator."""

    def __init__(
        self, batches: Any, first: Any = _NOTHING, if_empty: Callable[[], None] | None = None
    ) -> None:
        self._batches, self._first, self._if_empty = batches, first, if_empty

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        batch, self._first = self._first, _NOTHING
        if_empty, self._if_empty = self._if_empty, None
        if batch is _NOTHING:
            batch = next(self._batches, _NOTHING)
        if batch is not _NOTHING:
            return batch
        if if_empty:
            if_empty()
        raise StopIteration

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)
