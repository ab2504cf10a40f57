"""The live objects that a save or a load was given, under unwrapped names."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException

from ..runtime.collectives import failing_together
from ..runtime.errors import CheckpointFixError
from ..runtime.wording import some_of
from ._names import unwrapped_name
from ._owners import find_helpers


class Job:
    def __init__(
        self, model: Any, optimizer: Any, scheduler: Any, scaler: Any, data: Any, helpers: Any
    ) -> None:
        _require_supported(model)
        self.model: torch.nn.Module = model
        self.optimizers, self.schedulers = _listed(optimizer), _listed(scheduler)
        self.scaler, self.data = scaler, data
        self.helpers = find_helpers(model, self.optimizers, helpers)
        stateful = {"scheduler": self.schedulers, "scaler": [scaler], "data": [data]}
        for argument, given in stateful.items():
            for each in given:
                if each is not None and not hasattr(each, "load_state_dict"):
                    kind = type(each).__name__
                    raise CheckpointFixError(f"{argument}: a {kind} has no `load_state_dict`")
        if not all(hasattr(each, "param_groups") for each in self.optimizers):
            raise CheckpointFixError("optimizer: give an optimizer, or a list of them")
        if self.schedulers and not self.optimizers:
            raise CheckpointFixError("a scheduler needs its optimizer, which holds the rate")

        # Not torch's `get_state_dict`, which steps a fresh optimizer to make up its state.
        self._raw = model.state_dict(keep_vars=True)
        self._keys = {unwrapped_name(model, key): key for key in self._raw}
        entries = {name: self._raw[key] for name, key in self._keys.items()}
        self.tensors = {name: v for name, v in entries.items() if _is_weight(name, v)}
        self.objects = {name: v for name, v in entries.items() if name not in self.tensors}
        self.names = {id(p): unwrapped_name(model, key) for key, p in model.named_parameters()}
        buffers = set(map(id, model.buffers()))
        self.buffers = {name for name, tensor in self.tensors.items() if id(tensor) in buffers}
        if on_meta := [name for name, tensor in self.tensors.items() if tensor.is_meta]:
            raise CheckpointFixError(
                f"these tensors are on the meta device: {some_of(on_meta)}. Call `to_empty` first"
            )

    def ties(self) -> list[list[str]]:
        """The names of each tensor that has several."""
        names = defaultdict(list)
        for name, tensor in self.tensors.items():
            names[id(tensor)].append(name)
        return [group for group in names.values() if len(group) > 1]

    def commit(self, objects: dict[str, Any]) -> None:
        """The tensors were filled in place. This sets the rest, and runs the model's own hooks."""
        for name, value in objects.items():
            self._raw[self._keys[name]] = value
        self.model.load_state_dict(self._raw)

    def kinds(self) -> dict[str, list[str]]:
        """Several of torch's classes have the same settings, and would take each other's state."""
        optimizers = sorted(_torch_class(each) for each in self.optimizers)
        return {"optimizer": optimizers, "scheduler": [*map(_torch_class, self.schedulers)]}

    def scheduler_state(self) -> Any:
        states = [each.state_dict() for each in self.schedulers]
        return states[0] if len(states) == 1 else states


@contextlib.contextmanager
def all_ranks_failing_together(doing: str) -> Iterator[None]:
    """A failure on one rank is a `CheckpointFixError` on all. The block holds no collective."""
    with failing_together(), explained(doing):
        yield


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except CheckpointFixError:
        raise
    except CheckpointException as wrapped:  # Every rank has it.
        rank, (cause, _) = next(iter(wrapped.failures.items()))
        raise CheckpointFixError(f"cannot {doing}: on rank {rank}, {cause!r}") from wrapped
    except Exception as error:
        raise CheckpointFixError(f"cannot {doing}: {type(error).__name__}: {error}") from error


def _torch_class(instance: Any) -> str:
    """Empty for another's class, which may well stand in for one of torch's."""
    inner = [_torch_class(each) for each in getattr(instance, "_schedulers", ())]
    if not (type(instance).__module__.startswith("torch.optim") and all(inner)):
        return ""
    name = type(instance).__name__
    return f"{name}({', '.join(inner)})" if inner else name


def _is_weight(name: str, value: Any) -> bool:
    """A module's extra state may be a tensor whose size changes."""
    return isinstance(value, torch.Tensor) and not name.endswith("_extra_state")


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _require_supported(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise CheckpointFixError(f"model: a {type(model).__name__} is not a torch.nn.Module")
    first = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    if any(isinstance(module, first) for module in model.modules()):
        raise CheckpointFixError("FSDP1 is not supported: shard the model with `fully_shard`")
