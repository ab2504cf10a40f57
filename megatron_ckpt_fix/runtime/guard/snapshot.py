"""One rank's fingerprints of its live state, and the flaws that equal values would hide."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from .. import components, optimizer_view
from ..collectives import rank, size
from ..garbage import collector_paused
from .fingerprints import Box, Sums, bits_of, is_readable
from .optimizer_state import ParameterState, parameter_states
from .packing import PlainSnapshot, of_rank
from .placement import Piece

_COORDINATES = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor", "context")


class Snapshot:
    def __init__(self, models: list[torch.nn.Module], places: dict[str, list[Piece]]) -> None:
        """`places` goes by the models' own names. What it lacks is compared rank by rank."""
        self._models, self._places = models, places
        self._sums = Sums()
        self._kinds: dict[tuple[str, str], str] = {}
        self._facts: dict[tuple[str, str], list[str]] = {}
        self._flaws: dict[str, list[str]] = {}
        self._unread: set[tuple[str, str]] = set()
        self._left_out: dict[str, str] = {}
        self.errors: list[str] = []
        self._setup = {getattr(sys.modules.get("megatron.core"), "__version__", "")}
        self.random: dict[str, list[str]] = {}
        self.unsaved_random: dict[str, list[str]] = {}
        self.drawn: set[str] = set()  # The streams that the first step drew from.
        self.run: dict[str, Any] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A failure is reported by all ranks together, and must not cost the job its save."""
        if torch.cuda.is_initialized():
            # Offloaded state may be on its way. An error here is the job's own, from a kernel.
            torch.cuda.synchronize()
        try:
            with collector_paused():
                yield
        except Exception as error:
            self.errors.append(f"{type(error).__name__}: {error}")

    def add_weights(
        self, is_late: bool = False, only: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """Once the model has run, its buffers may have changed. `only` has the values to read."""
        for name, tensor in optimizer_view.weights_of(self._models).items():
            is_weight = isinstance(tensor, torch.nn.Parameter)
            component = components.WEIGHTS if is_weight else components.BUFFERS
            pieces = self._pieces(name, tensor)
            if only is not None and name not in only:
                reason = "not loaded"
            elif is_late and not is_weight:
                reason = "the model ran without its forward hooks"
            else:
                value = tensor if only is None else only[name]
                self._add(component, name in self._places, pieces, value, 0, rank())
                continue
            for piece in pieces:
                self.leave_out(piece.name, reason)

    def add_optimizer_state(self, parts: list[Any]) -> None:
        for state in self._states(parts):
            name, part, slot = state
            holder = rank()
            if optimizer_view.is_spread(part):  # The group's ranks hold one copy between them.
                holder = dist.get_global_rank(part.data_parallel_group, 0)
            for component, suffix, tensor in state.tensors():
                fits = tensor is None or tensor.numel() == slot.updated.numel()
                pieces = self._pieces(name, slot.param)
                if tensor is not None and not fits:  # Such as a factor of a preconditioner.
                    pieces = [Piece(name, 0, Box.all_of(tensor.shape))]
                pieces = [p._replace(name=p.name + suffix) for p in pieces]
                is_placed, start = fits and name in self._places, slot.start if fits else 0
                self._add(component, is_placed, pieces, tensor, start, holder)
            self.add_fact(components.STEPS, {"step": slot.step}, self._label(name))
        for part in parts:
            self.add_fact(components.LOSS_SCALE, optimizer_view.scaler_of(part))

    def add_settings(self, parts: list[Any], scheduler: Any) -> None:
        for name, _, slot in self._states(parts):
            self._setup.add(f"offload {slot.group is not slot.inner_group}")
            self.add_fact(components.RATES, slot.rates, self._label(name))
            if "step" in (found := slot.settings):  # Where its value counts, it is among the steps.
                found["step"] = "present"
            self.add_fact(components.SETTINGS, found, self._label(name))
        if scheduler is not None:
            self.add_fact(components.SCHEDULER, optimizer_view.plain(scheduler.state_dict()))

    def add_tensor(
        self, component: str, name: str, part: torch.Tensor | None, box: Box, is_placed: bool = True
    ) -> None:
        """For a caller that knows the tensor's name and shape."""
        self._add(component, is_placed, [Piece(name, 0, box)], part, 0, rank())

    def add_share(
        self, component: str, name: str, part: torch.Tensor | None, box: Box, holder: int
    ) -> None:
        """For a part of a copy that several ranks hold between them. `holder` is one of those."""
        self._add(component, True, [Piece(name, 0, box)], part, 0, holder, by_offset=False)

    def leave_out(self, name: str, reason: str) -> None:
        self._left_out[name] = reason

    def add_fact(self, component: str, values: dict[str, Any], name: str = "") -> None:
        if values:
            self._facts.setdefault((component, json.dumps(values, sort_keys=True)), []).append(name)

    def add_flaw(self, flaw: str, name: str) -> None:
        self._flaws.setdefault(flaw, []).append(self._label(name))

    def add_lacking(self, checkpoint: str, keys: Iterable[str]) -> None:
        """Keys that a load asked for and did not get."""
        flaw = f"{checkpoint} lacks keys that the job asked for, so they were not restored"
        for key in keys:
            self._flaws.setdefault(flaw, []).append(key)

    def check_sharing(self, parts: list[Any]) -> None:
        owners: dict[tuple[torch.device, int], str] = {}
        for name, _, slot in self._states(parts):
            for kind, tensor in slot.state.items():
                if not (is_readable(tensor) and tensor.numel()):
                    continue
                if owners.setdefault((tensor.device, tensor.data_ptr()), name) != name:
                    self.add_flaw(f"several parameters share one {kind} tensor", name)

    def check_attachment(
        self, parts: list[Any], names: dict[int, str], models: list[torch.nn.Module]
    ) -> None:
        """`names` has the ids that the models' parameters had before the load."""
        live = set(map(id, optimizer_view.weights_of(models).values()))
        for slot in (slot for part in parts for slot in optimizer_view.slots_of(part)):
            if id(slot.param) in names and id(slot.param) not in live:
                flaw = "the optimizer updates tensors that the model no longer holds"
                self.add_flaw(flaw, names[id(slot.param)])

    def check_masters(self, parts: list[Any]) -> None:
        """For a load of the weights alone, after which the masters must have been refreshed."""
        for name, _, slot in self._states(parts):
            master = slot.master
            if master is None or master.dtype != torch.float32 or not is_readable(master):
                continue
            if is_readable(slot.param):
                weights = slot.param.detach().reshape(-1)[slot.start :][: master.numel()]
                rounded = master.detach().reshape(-1).to(weights.device, weights.dtype)
                if not torch.equal(rounded, weights):
                    flaw = "the master weights are not the loaded ones, and will overwrite them"
                    self.add_flaw(flaw, name)

    def as_plain(self) -> PlainSnapshot:
        sums: dict[Any, int] = {}
        coordinates: list[int] = []
        with self.reading():
            sums, coordinates = self._sums.totals(), _coordinates()
        return {
            "coordinates": coordinates,
            "setup": self._setup,
            "sums": sums,
            "kinds": self._kinds,
            "facts": self._facts,
            "random": self.random,
            "unsaved_random": self.unsaved_random,
            "drawn": self.drawn,
            "run": self.run,
            "flaws": self._flaws,
            "unread": self._unread,
            "left_out": self._left_out,
            "errors": self.errors,
        }

    def _states(self, parts: list[Any]) -> Iterator[ParameterState]:
        weights = optimizer_view.weights_of(self._models)
        return parameter_states(parts, {id(tensor): name for name, tensor in weights.items()})

    def _pieces(self, name: str, tensor: torch.Tensor) -> list[Piece]:
        return self._places.get(name) or [Piece(name, 0, Box.all_of(tensor.shape))]

    def _label(self, name: str) -> str:
        """A name that does not depend on the layout, or else one that is this rank's alone."""
        if name in self._places:
            return self._places[name][0].name
        return of_rank(name, rank()) if size() > 1 else name

    def _add(
        self,
        component: str,
        is_placed: bool,
        pieces: list[Piece],
        tensor: torch.Tensor | None,
        start: int,
        holder: int,
        by_offset: bool = True,
    ) -> None:
        if tensor is not None and not is_readable(tensor):
            self._unread.update((component, piece.name) for piece in pieces)
            return
        bits = bits_of(tensor)
        dtype = "" if tensor is None else str(tensor.dtype).removeprefix("torch.")
        for piece in pieces:
            first = max(start, piece.start)
            run = bits[first - start : max(piece.stop - start, 0)]
            key = component, piece.name, piece.box.offset if by_offset else (), holder
            self._sums.add_bits(key, run, piece.box, first - piece.start)
            shape = "x".join(map(str, piece.box.whole)) if is_placed else "local"
            self._kinds[component, piece.name] = f"{shape} {dtype}"


def _coordinates() -> list[int]:
    """Equal on every rank of two jobs only if they have the same layout."""
    state = sys.modules.get("megatron.core.parallel_state")
    if not (state and state.model_parallel_is_initialized()):
        return []
    return [getattr(state, f"get_{kind}_parallel_rank")() for kind in _COORDINATES]
