"""What Megatron-LM or Megatron-Bridge is doing, as the guard's edits of them have told it.

An edit keeps a `Loop` or a `Call` in a local variable, and this module refers to it only weakly.
So it ends with that function, however the function ends, and no training step needs an edit.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

LOOP, SAVE, LOAD = "loop", "save", "load"
RESUMED = "resumed"  # The options of the last job that Megatron's own function has loaded.

# A patched Bridge, a patched core and the import each have a copy of this module.
shared: dict[str, Any] = vars(sys).setdefault("_megatron_ckpt_fix_loops_1", {})


class Progress(NamedTuple):
    iteration: int  # The number that are complete.
    samples: int | None
    may_be_moved: bool  # An option moves the position on purpose after a load.


@dataclass
class Loop:
    """Megatron's own `train`."""

    options: Any  # Megatron-LM's `args`, or Bridge's `ConfigContainer`.
    progress: Callable[[], Progress]
    start: Progress
    batches: Any  # The training data's iterator, or one for each virtual stage.
    trains: bool = True


@dataclass
class Call:
    """Megatron's own `save_checkpoint` or `load_checkpoint`, from any loop."""

    options: Any
    iteration: object = None


def refer_to(holder: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(holder)
    except TypeError:  # None, or options in a `SimpleNamespace`.
        return lambda: holder


def announce(role: str, holder: Any) -> Any:
    shared[role] = refer_to(holder)
    return holder


def current(role: str) -> Any:
    reference = shared.get(role)
    return reference and reference()


def loop_progress() -> Progress | None:
    """None unless Megatron's own loop runs: no other is bound to keep Megatron's counters."""
    if not (loop := current(LOOP)):
        return None
    progress: Progress = loop.progress()
    if (save := current(SAVE)) and isinstance(save.iteration, int):
        return progress._replace(iteration=save.iteration)
    return progress


def position(iteration: object, resumed: bool = False) -> dict[str, int]:
    """The loop's, or else the `iteration` of a state dict. What is unknown is left out."""
    if progress := loop_progress():
        if resumed and progress.may_be_moved:
            return {}
        samples = {} if progress.samples is None else {"samples": progress.samples}
        return {"iteration": progress.iteration, **samples}
    if resumed and current(RESUMED) is not None:
        return {}
    if not resumed and (save := current(SAVE)):
        iteration = save.iteration or None  # A loop that does not count leaves it at 0.
    return {"iteration": iteration} if isinstance(iteration, int) else {}


def is_loop_loading() -> bool:
    """Then every rank is."""
    return current(LOAD) is not None
