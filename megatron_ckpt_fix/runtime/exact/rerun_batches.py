"""Gives an interrupted step its batches again, where the data loader was saved after them."""

from typing import Any

from .. import kinds, log


def keep_batches(machine: Any, state: dict[str, Any]) -> None:
    """At a resume. The machine itself loads them only after the step, or never."""
    saved = state.get("rerun_state_machine") or {}
    if getattr(saved.get("state"), "name", "NOT_RUNNING_YET") != "NOT_RUNNING_YET":
        machine.ckpt_fix_batches = (saved.get("sharded") or {}).get("data_iterator_checkpoints")


def give_back_batches(machine: Any, iterators: Any, method: str) -> None:
    """Before the first step. A loader with that `method` has been put where the save found it.

    Other loaders start from the count of samples, which the interrupted step has not moved.
    """
    if "ckpt_fix_batches" not in vars(machine):
        return
    saved = vars(machine).pop("ckpt_fix_batches") or []
    stages = iterators if isinstance(iterators, list) else [iterators]
    stages = [each for each in stages if each is not None]
    is_ahead = [hasattr(getattr(stage, "iterable", None), method) for stage in stages]
    if not any(is_ahead):
        return
    if len(saved) != len(stages):
        log.log_warning(
            "the data loader was saved in the middle of a step, and that step's batches cannot be "
            "read on this layout, so they are skipped. Resume on the layout that saved it, or "
            "choose an earlier checkpoint with ckpt_step",
            kinds.DATA,
        )
        return
    for stage, ahead, held in zip(stages, is_ahead, saved, strict=True):
        if ahead and held["saved_microbatches"]:
            stage.iterable = _Replay(stage, held["saved_microbatches"])


class _Replay:
    """Stands in for the loader of a `RerunDataIterator`, and puts it back with the last batch."""

    def __init__(self, owner: Any, batches: list[Any]) -> None:
        self._owner, self._loader, self._batches = owner, owner.iterable, list(batches)

    def __next__(self) -> Any:
        if len(self._batches) == 1:
            self._owner.iterable = self._loader
        return self._batches.pop(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
