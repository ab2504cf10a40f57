"""Follows a model from its loads to its first update, and then leaves no hook behind.

Each rank fingerprints its weights at its own first forward pass with gradients. The ranks compare
only at the update, since a collective in a forward pass would stop a pipeline.
"""

import os
import weakref
from typing import NamedTuple

import torch

from .. import components
from ..collectives import rank
from ..optimizer_view import slots_of, weights_of
from . import participants, same_run
from .announcing import Evidence, Origin, announce_unverified, reduce_and_judge
from .contents import Contents
from .loop_progress import announce, current, position
from .requests import Delivery
from .snapshot import Snapshot
from .stream_watch import StreamWatch
from .temporary_hooks import Hooks
from .verdict import Intent, subject_of, unguarded

_BOUNDS = ("max_lr", "min_lr")
_LATEST = "resume"  # Its role among the things that all copies of these modules share.
_MOST_LOADS = 8  # Of weights alone, into one model. Each costs a pass over the weights.


class Load(NamedTuple):
    origin: Origin
    contents: Contents
    has_optimizer: bool
    has_streams: bool
    iteration: object
    delivery: Delivery


# Their hooks keep them alive.
_waiting: "weakref.WeakValueDictionary[int, Resume]" = weakref.WeakValueDictionary()
_loaded_streams = StreamWatch()  # The last load of them counts for every model.


class Resume:
    def __init__(self, contents: Contents) -> None:
        self._parts = contents.parts
        self._models: list[torch.nn.Module] = []
        self._loads: list[Load] = []
        self._hooks = Hooks()
        self._watcher = Snapshot([], {})  # For the errors of the hooks.
        self._snapshots: list[Snapshot] = []  # One for each of `_judged`.
        self._has_run = self._has_trained = self._scheduler_loaded = self._overrides = False
        self._names: dict[int, str] = {}
        self._last_words: weakref.finalize[..., Resume] | None = None
        self._streams = StreamWatch() if _loaded_streams.seen else _loaded_streams
        self.optimizer_replaced = self.weights_replaced = False
        with self._watcher.reading():
            self._configured = self._bounds()
            if (scheduler := participants.scheduler_of(self._parts)) is not None:
                self._hooks.before_call(scheduler, "load_state_dict", self._note_scheduler)
        for part in self._parts:
            self._hooks.before_call(part, "zero_grad", self._look_at_streams)
            self._hooks.before_call(part, "prepare_grads", self.conclude)

    @property
    def has_optimizer(self) -> bool:
        return any(load.has_optimizer for load in self._loads)

    def is_about(self, contents: Contents) -> bool:
        """A rank may hold no part of a model, as with an adapter on other pipeline stages."""
        if self._models and contents.models:
            return any(model in self._models for model in contents.models)
        return any(part in self._parts for part in contents.parts)

    def add(self, load: Load) -> None:
        self._loads.append(load)
        later = [each for each in self._loads[1:] if not each.has_optimizer]
        if len(later) > _MOST_LOADS:
            self._loads = [each for each in self._loads if each is not later[0]]
        self._snapshots, self._has_trained = [], False
        for model in load.contents.models:
            if model not in self._models:
                self._models.append(model)
                if self._parts:  # Else no update would ever remove the hook.
                    self._hooks.before_forward(model, self._before_forward)
        with self._watcher.reading():
            self._names |= {id(t): name for name, t in weights_of(load.contents.models).items()}
        self._prepare_last_words(self._judged[-1])

    def expect_streams(self, streams: StreamWatch) -> None:
        if not self._has_trained:
            self._streams, self._has_run = streams, False

    def give_way(self) -> None:
        """To a second resume of the same model, which need not load any streams."""
        global _loaded_streams
        self.close()
        if any(load.origin is _loaded_streams.origin for load in self._loads):
            _loaded_streams = StreamWatch()

    def close(self) -> None:
        _waiting.pop(id(self), None)
        self._hooks.close()
        if self._last_words:
            self._last_words.detach()

    def conclude(self, has_trained: bool = True) -> None:
        """Every rank must call it."""
        self.close()
        if not self._snapshots:
            self._read(is_late=has_trained or self._has_run)
        first = self._snapshots[0]
        with first.reading():
            first.drawn = self._streams.drawn_from()
            first.check_sharing(self._parts)
            if self.has_optimizer:
                first.add_optimizer_state(self._parts)
            elif has_trained:
                first.check_masters(self._parts)
        for load in self._loads:
            got = set().union(*(other.delivery.got for other in self._loads if other is not load))
            keys = [key for key in load.delivery.lacking if key not in got]
            first.add_lacking(load.origin.checkpoint, keys)
        pairs = zip(self._judged, self._snapshots, strict=True)
        reduce_and_judge([self._evidence(load, snapshot) for load, snapshot in pairs])

    def conclude_without_training(self) -> None:
        if id(self) in _waiting:
            self._look_at_streams()
            self.conclude(has_trained=False)

    @property
    def _judged(self) -> list[Load]:
        """The record beside the optimizer's state knows the weights that belong to it."""
        return [load for load in self._loads if load.has_optimizer] or self._loads

    def _evidence(self, load: Load, snapshot: Snapshot) -> Evidence:
        snapshot.random = self._streams.seen
        snapshot.errors += self._watcher.errors
        origin = load.origin
        if load.has_optimizer:
            others = [each.origin for each in self._loads if each.has_streams]
            self._streams.find_beside_weights(origin.record, others)
            origin = origin._replace(record=self._streams.with_saved_streams(origin.record))
        intent = Intent(
            optimizer=load.has_optimizer,
            scheduler=self._scheduler_loaded,
            random=load.has_optimizer and self._streams.origin is not None,
            overrides=self._overrides,
            new_weights=load.has_optimizer or not load.contents.has_earlier_weights(snapshot),
            optimizer_replaced=self.optimizer_replaced,
            weights_replaced=self.weights_replaced,
        )
        return Evidence(origin, snapshot, intent)

    def _prepare_last_words(self, load: Load) -> None:
        if self._last_words:
            self._last_words.detach()
        if rank() == 0:
            about = load.origin, load.has_optimizer, os.getpid()
            self._last_words = weakref.finalize(self, _tell_of_no_update, *about)

    def _note_scheduler(self) -> None:
        self._scheduler_loaded = True

    def _look_at_streams(self) -> None:
        """A step may draw for its batch before the model runs, so each sign of one gets a look."""
        if not self._has_trained:
            with self._watcher.reading():
                self._streams.look()

    def _before_forward(self, model: torch.nn.Module) -> None:
        """A pass without gradients may be a reference's, whose weights are swapped in."""
        if self._has_trained:
            return
        has_gradients = torch.is_grad_enabled()
        # A loop may train in eval mode, but a pass in training mode is the surer sign.
        is_step = has_gradients and (model.training or not self._snapshots)
        if is_step or not self._has_run:
            self._look_at_streams()
        if is_step:
            self._read()
        self._has_run, self._has_trained = True, has_gradients and model.training

    def _read(self, is_late: bool = False) -> None:
        self._snapshots = [load.contents.new_snapshot() for load in self._judged]
        for load, snapshot in zip(self._judged, self._snapshots, strict=True):
            with snapshot.reading():
                # A load of weights alone answers only for those that it asked for.
                only = None if load.has_optimizer else load.contents.held_weights()
                snapshot.add_weights(is_late, only)
                scheduler = participants.scheduler_of(self._parts)
                self._overrides = bool(getattr(scheduler, "override_opt_param_scheduler", False))
                snapshot.add_settings(self._parts if load.has_optimizer else [], scheduler)
                if load.has_optimizer:
                    snapshot.add_fact(components.POSITION, position(load.iteration, resumed=True))
                    snapshot.run = same_run.describe(resumed=True)
        with self._snapshots[0].reading():
            self._snapshots[0].check_attachment(self._parts, self._names, self._models)
            if self._overrides:
                self._check_bounds(self._snapshots[0])

    def _bounds(self) -> dict[int, list[object]]:
        slots = (slot for part in self._parts for slot in slots_of(part))
        return {id(slot.param): [slot.group.get(name) for name in _BOUNDS] for slot in slots}

    def _check_bounds(self, snapshot: Snapshot) -> None:
        for param, bounds in self._bounds().items():
            for name, now, wanted in zip(_BOUNDS, bounds, self._configured[param], strict=True):
                if wanted is not None and now != wanted and param in self._names:
                    flaw = f"{components.RATES}: {name} is {now}, not the configured {wanted}"
                    snapshot.add_flaw(flaw, self._names[param])


def watch(load: Load) -> None:
    """A second resume of a model replaces the first. A load of weights alone adds to it."""
    resume = next((each for each in _waiting.values() if each.is_about(load.contents)), None)
    if resume and resume.has_optimizer and load.has_optimizer:
        resume.give_way()
        resume = None
    resume = resume or Resume(load.contents)
    _waiting[id(resume)] = resume
    announce(_LATEST, resume).add(load)
    if load.has_optimizer and load.has_streams:
        note_streams(load)


def note_streams(load: Load) -> None:
    global _loaded_streams
    _loaded_streams = StreamWatch(load.origin)
    for resume in _waiting.values():
        resume.expect_streams(_loaded_streams)


def note_unwatched(contents: Contents) -> None:
    """They go on watching, since the other ranks may not know of that load."""
    for resume in _waiting.values():
        if resume.is_about(contents):
            resume.weights_replaced = True
            resume.optimizer_replaced |= contents.has_optimizer


def conclude_without_training() -> None:
    """Every rank of Megatron's loops calls it, where no training will follow the last load."""
    if resume := current(_LATEST):
        resume.conclude_without_training()


def _tell_of_no_update(origin: Origin, is_resume: bool, process: int) -> None:
    """When the model is dropped, or the process ends. The other ranks may be gone by then."""
    if os.getpid() == process:
        text = f"{subject_of(is_resume)} not verified: no update of the model followed it"
        has_record = origin.record or origin.damage
        announce_unverified(origin, is_resume, text if has_record else unguarded(is_resume))
