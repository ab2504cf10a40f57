"""How far Megatron-LM's or Megatron-Bridge's loop has come, if one of them is the caller.

It is read from their frames, so that no training step needs an edit.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

_LM, _BRIDGE = "megatron.training.", "megatron.bridge.training."
# Options that move the position on purpose after a load.
_MOVING = ("finetune", "override_ckpt_iteration", "iterations_to_skip")


class Progress(NamedTuple):
    iteration: int  # The number that are complete.
    samples: int | None
    may_be_moved: bool


def loop_progress() -> Progress | None:
    for module, frame in _loop_frames("train", "save_checkpoint"):
        names = frame.f_locals
        if module.startswith(_LM) and {"iteration", "args"} <= names.keys():
            args, config = names["args"], names.get("cfg")
            # 0.21.0 counts in its train state. 0.20.1 has one too, but does not keep it current.
            counters = names.get("train_state") if _samples(args) is None else args
            sections = (getattr(config, name, None) for name in ("train", "checkpoint"))
            return Progress(names["iteration"], _samples(counters), _moves(args, *sections))
        state: Any = names.get("global_state", names.get("state"))
        if module.startswith(_BRIDGE) and hasattr(state, "train_state"):
            counters = state.train_state
            return Progress(counters.step, _samples(counters), _moves(state.cfg.train))
    return None


def position(iteration: object, resumed: bool = False) -> dict[str, int]:
    """The loop's, or else the `iteration` of a state dict if that is a number."""
    if not (progress := loop_progress()):
        return {"iteration": iteration} if isinstance(iteration, int) else {}
    if resumed and progress.may_be_moved:
        return {}
    samples = {} if progress.samples is None else {"samples": progress.samples}
    return {"iteration": progress.iteration, **samples}


def is_loop_loading() -> bool:
    """Then every rank is."""
    return any(_loop_frames("load_checkpoint", "_load_checkpoint_from_path"))


def _samples(counters: Any) -> int | None:
    return getattr(counters, "consumed_train_samples", None)


def _moves(*options: Any) -> bool:
    return any(getattr(each, name, None) for each in options for name in _MOVING)


def _loop_frames(*functions: str) -> Iterator[tuple[str, FrameType]]:
    frame = sys._getframe().f_back
    while frame:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in functions and module.startswith((_LM, _BRIDGE)):
            yield module, frame
        frame = frame.f_back
