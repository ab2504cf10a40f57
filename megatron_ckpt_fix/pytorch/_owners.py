"""For optimizers that give each parameter one owning rank, such as DMuon.

Only their four helper functions know where the values are. Owners change with the world size, and
the setters skip what they are not given, so every rank gets everything.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch

from ..runtime.errors import CheckpointFixError
from ..runtime.wording import some_of
from ._names import unwrapped_name

_FUNCTIONS = [f"{verb}_{of}_state_dict" for verb in ("get", "set") for of in ("model", "optimizer")]
_GROUPS = "param_groups"


def find_helpers(model: torch.nn.Module, optimizers: list[Any], given: Any) -> Any:
    if given is None and hasattr(model, "_dedicated_comm_ctx"):  # DMuon's mark.
        given = sys.modules["dmuon"]
    if given is None:
        modules = [type(optimizer).__module__.partition(".")[0] for optimizer in optimizers]
        given = next((m for m in map(sys.modules.get, modules) if _has_own_helpers(m)), None)
    elif missing := _missing(given):
        raise CheckpointFixError(f"helpers: {given!r} lacks {some_of(missing)}")
    if given is not None and len(optimizers) > 1:
        raise CheckpointFixError("an optimizer with owning ranks must be the only one")
    return given


class Owned:
    """Whole tensors, through the helpers. Every rank must call each method."""

    def __init__(self, model: torch.nn.Module, helpers: Any) -> None:
        self._model, self._helpers = model, helpers
        self._keys: dict[str, str] = {}

    def weights(self, on_every_rank: bool) -> dict[str, torch.Tensor]:
        found = _call(self._helpers.get_model_state_dict, on_every_rank, self._model)
        self._keys = {unwrapped_name(self._model, key): key for key in found}
        return {name: found[key] for name, key in self._keys.items()}

    def state(self, optimizer: Any, on_every_rank: bool) -> dict[str, Any]:
        return _call(self._helpers.get_optimizer_state_dict, on_every_rank, self._model, optimizer)

    def set_weights(self, weights: dict[str, torch.Tensor]) -> None:
        full = {key: weights[name] for name, key in self._keys.items()}
        self._helpers.set_model_state_dict(self._model, full)

    def set_state(self, optimizer: Any, state: dict[str, Any]) -> None:
        optimizer.state.clear()  # The setters only add.
        self._helpers.set_optimizer_state_dict(self._model, optimizer, state)

    def fitted(self, saved: Any, live: dict[str, Any], kept: Collection[str]) -> dict[str, Any]:
        """A copy of the saved state, checked for all that the setter would skip or only warn of."""
        if not isinstance(saved, dict) or saved.keys() - live.keys() or _GROUPS not in saved:
            raise CheckpointFixError("the checkpoint holds another kind of optimizer's state")
        if len(saved[_GROUPS]) != len(live[_GROUPS]):
            numbers = f"{len(saved[_GROUPS])} parameter groups, and the job {len(live[_GROUPS])}"
            raise CheckpointFixError(f"the checkpoint's optimizer has {numbers}")
        state, own = copy.deepcopy(saved), {self._keys.get(name, name) for name in kept}
        for section, entries in state.items():
            if isinstance(entries, dict) and all(isinstance(e, dict) for e in entries.values()):
                state[section] = {key: e for key, e in entries.items() if key not in own}
                if unknown := state[section].keys() - self._keys.values():
                    raise CheckpointFixError(
                        "the checkpoint has optimizer state for no parameter of this model: "
                        f"{some_of(unknown)}"
                    )
                state[section] |= {key: e for key, e in live[section].items() if key in own}
        return state


def _has_own_helpers(module: Any) -> bool:
    """torch has four functions of these names too, which a module may import, wrap or imitate."""
    return not _missing(module) and not any(_is_torchs(getattr(module, n)) for n in _FUNCTIONS)


def _is_torchs(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    home = str(getattr(function, "__module__", ""))
    return home.startswith("torch.") or "options" in inspect.signature(function).parameters


def _missing(helpers: Any) -> list[str]:
    return [name for name in _FUNCTIONS if not hasattr(helpers, name)]


def _call(getter: Any, on_every_rank: bool, *arguments: Any) -> dict[str, Any]:
    has_choice = "rank0_only" in inspect.signature(getter).parameters
    return dict(getter(*arguments, **({"rank0_only": not on_every_rank} if has_choice else {})))
