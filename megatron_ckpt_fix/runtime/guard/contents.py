"""The live objects behind a sharded state dict, or behind a legacy checkpoint's models."""

import sys
from typing import Any

import torch

from ..optimizer_view import weights_of
from ..trees import OF_MEGATRON, KeyPath, leaves
from . import participants
from .placement import Piece, pieces_of, sharded_entries
from .snapshot import Snapshot

# Every rank has it, even one that holds none of the distributed optimizer's tensors.
_OPTIMIZER_FORMAT = "param_state_sharding_type"


class Contents:
    """It holds no tensor of the state dict, so it may outlive that."""

    def __init__(self, state: Any, models: list[torch.nn.Module] | None = None) -> None:
        self.is_legacy = self.has_optimizer = models is not None
        self.models = list(models or ())
        self.parts: list[Any] = []
        self.paths: dict[str, KeyPath] = {}  # Of the weights that the state dict holds.
        self._places: dict[str, list[Piece]] = {}
        reader = Snapshot([], {})
        with reader.reading():
            if not self.is_legacy:
                self._read(state)
            self.parts = participants.optimizers_of(self.models)
        self.errors = reader.errors
        self._earlier_weights: dict[Any, int] | None = None

    def new_snapshot(self) -> Snapshot:
        snapshot = Snapshot(self.models, self._places)
        snapshot.errors += self.errors
        return snapshot

    def held_weights(self) -> dict[str, torch.Tensor]:
        weights = weights_of(self.models)
        return {
            name: each for name, each in weights.items() if self.is_legacy or name in self.paths
        }

    def remember_weights(self) -> None:
        """Before a load of weights alone, which may be a reference's that is swapped out again."""
        if self.parts:
            snapshot = self.new_snapshot()
            with snapshot.reading():
                snapshot.add_weights(only=self.held_weights())
            self._earlier_weights = snapshot.as_plain()["sums"]

    def has_earlier_weights(self, now: Snapshot) -> bool:
        return self._earlier_weights is not None and self._earlier_weights == now.as_plain()["sums"]

    def _read(self, state: Any) -> None:
        entries = {}
        for path, leaf in leaves(state, OF_MEGATRON):
            if hasattr(leaf, "replica_id"):
                entries[id(leaf.data)] = path, leaf
                self.has_optimizer |= "optimizer." in leaf.key
            self.has_optimizer |= path[-1:] == (_OPTIMIZER_FORMAT,)
        self.models += participants.models_holding(entries)
        if self.has_optimizer and not self.models:  # The weights are kept elsewhere.
            self.models += participants.models_trained_with(e.data for _, e in entries.values())
            self._place({id(each.data): each for each in _described(self.models)})
            return
        for name, tensor in weights_of(self.models).items():
            if id(tensor) in entries:
                self.paths[name] = entries[id(tensor)][0]
        self._place({tensor: entry for tensor, (_, entry) in entries.items()})

    def _place(self, by_tensor: dict[int, Any]) -> None:
        for name, tensor in weights_of(self.models).items():
            if id(tensor) in by_tensor and (pieces := pieces_of(by_tensor[id(tensor)])):
                self._places[name] = pieces


def _described(models: list[Any]) -> list[Any]:
    """The job has made the same call, to describe its optimizer, but need not keep the result."""
    state = sys.modules.get("megatron.core.parallel_state")
    if not (state and state.model_parallel_is_initialized()):  # The call takes groups from there.
        return []
    return [entry for model in models for entry in sharded_entries(model.sharded_state_dict())]
