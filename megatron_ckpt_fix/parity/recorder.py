"""Fingerprints each optimizer step of this rank: state, inputs, outputs, gradients and update."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..runtime import components, optimizer_view
from ..runtime.guard import participants
from ..runtime.guard.fingerprints import Box, Sums, is_readable
from ..runtime.guard.optimizer_state import ParameterState, parameter_states
from ..runtime.guard.random_streams import live_streams
from ..runtime.optimizer_view import Slot
from ..runtime.trees import leaves
from .loop_iteration import completed_iterations
from .trace import GRADIENTS, INPUTS, OUTPUTS, STAGES, STATE, UPDATE, Stages, Writer


class _Step:
    def __init__(self) -> None:
        self.models: list[torch.nn.Module] = []  # Those that have run, with gradients on.
        self.streams: dict[str, str] = {}
        self.calls = 0
        self._stages: Stages = {stage: defaultdict(dict) for stage in STAGES}
        self._sums = Sums()

    def add(self, stage: str, component: str, name: str, value: Any) -> None:
        self._stages[stage][component][name] = value

    def add_tensor(self, stage: str, component: str, name: str, tensor: Any) -> None:
        """None stands for zeros."""
        tensor = getattr(tensor, "_local_tensor", tensor)
        self.add(stage, component, name, None)
        with torch._C.DisableTorchFunction():  # A job's modes would slow every small call.
            if tensor is None or is_readable(tensor):
                box = Box.all_of(() if tensor is None else _as_matrix(tensor.shape))
                self._sums.add((stage, component, name), tensor, box)

    def finish(self) -> Stages:
        for (stage, component, name), total in self._sums.totals().items():
            self.add(stage, component, name, f"{total:x}")
        return self._stages


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.position: int | None = None  # Of the next step, for a loop that says so itself.
        self._folder = folder
        self._writer: Writer | None = None
        self._step = _Step()
        self._is_updating = False
        self._outermost: torch.nn.Module | None = None  # Of the calls in progress.

    @property
    def has_seen_forward(self) -> bool:
        return bool(self._step.models)

    def checkpoint(self, event: str, path: str) -> None:
        self._open().checkpoint(event, path)
        if event == "load":
            self._step = _Step()

    def before_call(self, module: torch.nn.Module) -> None:
        """Called for every module, to find the outermost ones that are trained."""
        if self._outermost is not None:
            return
        self._outermost, step = module, self._step
        if _is_training(module) and module not in step.models:
            step.streams = step.streams or live_streams()
            step.models.append(module)
            for name, tensor in _weights(step.models).items():  # A forward pass may change these.
                is_new = len(step.models) == 1 or name.startswith(f"model{len(step.models) - 1}.")
                if is_new and not isinstance(tensor, torch.nn.Parameter):
                    step.add_tensor(STATE, components.BUFFERS, name, tensor)

    def after_call(self, module: torch.nn.Module, args: Any, *others: Any) -> None:
        """`others` are the keyword arguments and the output, unless the call has raised."""
        if module is not self._outermost:
            return
        self._outermost = None
        if others[1:] and _is_training(module):
            kwargs, output = others
            step = self._step
            step.calls += 1
            for name, tensor in _tensors_in(dict(enumerate(args)) | kwargs, f"call {step.calls}"):
                if not tensor.requires_grad:  # Else it is another module's output.
                    step.add_tensor(INPUTS, INPUTS, name, tensor)
            for name, tensor in _tensors_in(output, f"call {step.calls}"):
                step.add_tensor(OUTPUTS, OUTPUTS, name, tensor)

    @contextlib.contextmanager
    def update(self, optimizer: Any) -> Iterator[None]:
        """Around an optimizer's `step`. Those that it calls in turn belong to it."""
        if self._is_updating:
            yield
            return
        step, self._step, self._is_updating = self._step, _Step(), True
        try:
            parts = [] if optimizer is None else optimizer_view.parts_of(optimizer)
            _read_state(step, STATE, parts)
            for name, _, slot in _states(step, parts):
                step.add_tensor(GRADIENTS, GRADIENTS, name, _gradient(slot))
            now = live_streams()
            for name, digest in step.streams.items():
                if now.get(name) != digest:  # One that no step draws from need not be seeded.
                    step.add(STATE, components.RNG, name, digest)
            yield
            _read_state(step, UPDATE, parts)
            done = completed_iterations()
            self._open().step(self.position if done is None else done + 1, step.finish())
        finally:
            self._is_updating = False

    def _open(self) -> Writer:
        if not self._writer:
            place = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
            if dist.is_available() and dist.is_initialized():
                place = dist.get_rank(), dist.get_world_size()
            self._writer = Writer(self._folder, *place)
        return self._writer


def _is_training(module: torch.nn.Module) -> bool:
    """Not so in an evaluation, which a resumed run may leave out, or in a recomputation."""
    is_forward = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    return is_forward and any(param.requires_grad for param in module.parameters())


def _read_state(step: _Step, stage: str, parts: list[Any]) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Offload copies on streams of its own.
    if stage == STATE or not any(map(_gathers_late, step.models)):
        for name, tensor in _weights(step.models).items():
            if isinstance(tensor, torch.nn.Parameter):
                step.add_tensor(stage, components.WEIGHTS, name, tensor)
    groups: dict[int, Slot] = {}
    for state in _states(step, parts):
        name, _, slot = state
        for component, suffix, held in state.tensors():
            step.add_tensor(stage, component, name + suffix, held)
        step.add(stage, components.STEPS, name, slot.step)
        groups.setdefault(id(slot.group), slot)
    facts = [(components.LOSS_SCALE, "", optimizer_view.scaler_of(part)) for part in parts]
    if stage == STATE:
        for number, slot in enumerate(groups.values()):
            facts.append((components.RATES, f" of group {number}", slot.rates))
            facts.append((components.SETTINGS, f" of group {number}", _settings(slot)))
        if (scheduler := participants.scheduler_of(parts)) is not None:
            facts.append((components.SCHEDULER, "", optimizer_view.plain(scheduler.state_dict())))
    for component, owner, values in facts:
        for name, value in sorted(values.items()):
            step.add(stage, component, name + owner, json.dumps(value))


def _settings(slot: Slot) -> dict[str, Any]:
    """Without the current copy of the step that offload keeps from 0.21.0. A load may drop it."""
    found = slot.settings
    if slot.group is not slot.inner_group and found.get("step") == slot.step:
        del found["step"]
    return found


def _gathers_late(model: torch.nn.Module) -> bool:
    """Then other ranks' updates arrive only with the next forward pass."""
    return bool(getattr(getattr(model, "ddp_config", None), "overlap_param_gather", False))


def _weights(models: list[torch.nn.Module]) -> dict[str, torch.Tensor]:
    return optimizer_view.weights_of([_unwrapped(model) for model in models])


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    children = dict(model.named_children())
    is_wrapper = children.keys() == {"module"} and not (model._parameters or model._buffers)
    return _unwrapped(children["module"]) if is_wrapper else model


def _states(step: _Step, parts: list[Any]) -> Iterator[ParameterState]:
    names = {id(tensor): name for name, tensor in _weights(step.models).items()}
    return parameter_states(parts, names, with_unnamed=True)


def _gradient(slot: Slot) -> torch.Tensor | None:
    """Only this rank's share of it has been reduced."""
    gradient = getattr(slot.param, "main_grad", slot.param.grad)
    if gradient is None or slot.updated.shape == slot.param.shape:
        return gradient
    return gradient.reshape(-1)[slot.start :][: slot.updated.numel()]


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    for path, leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield name + "".join(f"[{key}]" for key in path), leaf


def _as_matrix(shape: torch.Size) -> tuple[int, int]:
    """No other rank adds to these sums, so any shape will do. This one has few weights."""
    return shape.numel() // 1024 + 1, 1024
