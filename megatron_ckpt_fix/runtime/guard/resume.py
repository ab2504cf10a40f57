"""Watches a job from its load to its first update, and then leaves no hook behind.

Each rank fingerprints its weights at its own first forward pass. The ranks compare only at the
update, since a collective in a forward pass would stop a pipeline.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import components, kinds, log, settings
from ..collectives import broadcast_from_rank_0, gather_to_rank_0, rank
from ..errors import Damaged
from ..optimizer_view import slots_of, weights_of
from ..paths import AnyPath, is_local
from . import participants, record_file
from .loop_progress import position
from .random_streams import live_streams
from .snapshot import Snapshot
from .verdict import Intent, Verdict

_BOUNDS = ("max_lr", "min_lr")
_waiting: "weakref.WeakSet[Resume]" = weakref.WeakSet()  # Their hooks keep them alive.


class Load(NamedTuple):
    folder: AnyPath
    has_optimizer: bool
    has_streams: bool
    iteration: object


class Resume:
    def __init__(
        self, snapshot: Snapshot, models: list[torch.nn.Module], parts: list[Any], load: Load
    ) -> None:
        self._snapshot, self._models, self._parts, self._load = snapshot, models, parts, load
        self._hooks = contextlib.ExitStack()
        for earlier in list(_waiting):
            if any(part in parts for part in earlier._parts):
                earlier._hooks.close()
        self._has_begun = self._scheduler_loaded = self._overrides = self.is_superseded = False
        self._saved = read_record(load.folder)  # Now, before a later save removes it.
        with snapshot.reading():
            self._names = {id(tensor): name for name, tensor in weights_of(models).items()}
            self._configured = self._bounds()
            if (scheduler := participants.scheduler_of(parts)) is not None:
                self._before(scheduler, "load_state_dict", self._note_scheduler)
        for part in parts:
            self._before(part, "zero_grad", self._look_at_streams)
            self._before(part, "prepare_grads", self._compare)
        for model in models:
            hook = torch.compiler.disable(lambda module, _: self._begin(module))
            self._hooks.enter_context(model.register_forward_pre_hook(hook))
        _waiting.add(self)
        self._hooks.callback(_waiting.discard, self)

    def _before(self, owner: Any, method: str, action: Callable[[], None]) -> None:
        own, original = vars(owner).get(method), getattr(owner, method)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self in _waiting:  # Another's wrapper may still hold this one.
                action()
            return original(*args, **kwargs)

        def restore() -> None:
            if vars(owner).get(method) is not watched:
                return
            if own:
                setattr(owner, method, own)
            else:
                delattr(owner, method)

        setattr(owner, method, watched)
        self._hooks.callback(restore)

    def _note_scheduler(self) -> None:
        self._scheduler_loaded = True

    def _look_at_streams(self) -> None:
        """A step may draw for its batch before the model runs, so each sign of one gets a look."""
        if not self._has_begun:
            with self._snapshot.reading():
                for name, digest in live_streams().items():
                    self._snapshot.random.setdefault(name, []).append(digest)

    def _begin(self, module: torch.nn.Module) -> None:
        if module in self._models:  # A deep copy of the model has the hook too.
            self._look_at_streams()
            self._read_model_and_settings()

    def _read_model_and_settings(self, is_late: bool = False) -> None:
        if self._has_begun:
            return
        self._has_begun, snapshot = True, self._snapshot
        with snapshot.reading():
            snapshot.add_weights(is_late)
            snapshot.check_attachment(self._parts, self._names)
            scheduler = participants.scheduler_of(self._parts)
            self._overrides = bool(getattr(scheduler, "override_opt_param_scheduler", False))
            snapshot.add_settings(self._parts if self._load.has_optimizer else [], scheduler)
            if self._load.has_optimizer:
                snapshot.add_fact(components.POSITION, position(self._load.iteration, resumed=True))
            if self._overrides:
                self._check_bounds()

    def _bounds(self) -> dict[int, list[Any]]:
        slots = (slot for part in self._parts for slot in slots_of(part))
        return {id(slot.param): [slot.group.get(name) for name in _BOUNDS] for slot in slots}

    def _check_bounds(self) -> None:
        for param, bounds in self._bounds().items():
            for name, now, wanted in zip(_BOUNDS, bounds, self._configured[param], strict=True):
                if wanted is not None and now != wanted and param in self._names:
                    flaw = f"{components.RATES}: {name} is {now}, not the configured {wanted}"
                    self._snapshot.add_flaw(flaw, self._names[param])

    def _compare(self) -> None:
        self._hooks.close()
        self._read_model_and_settings(is_late=True)
        snapshot, load = self._snapshot, self._load
        with snapshot.reading():
            snapshot.check_sharing(self._parts)
            if load.has_optimizer:
                snapshot.add_optimizer_state(self._parts)
            else:
                snapshot.check_masters(self._parts)
        intent = load.has_optimizer, self._scheduler_loaded, load.has_streams, self._overrides
        gather_and_judge(snapshot, Intent(*intent, self.is_superseded), *self._saved)


def supersede(parts: list[Any]) -> None:
    """They go on watching, since the other ranks may not know of it."""
    for earlier in _waiting:
        earlier.is_superseded |= any(part in parts for part in earlier._parts)


def read_record(folder: AnyPath) -> tuple[record_file.Record | None, str]:
    """On rank 0: the record, or what is wrong with it."""
    try:
        return record_file.read(Path(folder)) if rank() == 0 and is_local(folder) else None, ""
    except (Damaged, OSError) as error:
        return None, str(error)


def gather_and_judge(
    snapshot: Snapshot, intent: Intent, saved: record_file.Record | None, damage: str
) -> None:
    """Every rank must call it."""

    def judge() -> None:
        verdict = Verdict(saved, [each for each, _ in gathered], [Intent(*i) for _, i in gathered])
        if damage:
            log.warn(f"resume not verified: {damage}", kinds.STORAGE)
        if verdict.problems or verdict.errors:
            log.warn(str(verdict), kinds.STATE if verdict.problems else kinds.STORAGE)
        elif not damage:
            log.log_note(str(verdict))

    # Plain values only, since a patched tree's classes have another module than the import's.
    gathered = gather_to_rank_0((snapshot.as_plain(), tuple(intent)))
    if settings.strict_kinds():
        broadcast_from_rank_0(judge)
    elif gathered:
        judge()
