"""Words the error for something that a checkpoint lacks, with the options of the loop in use."""

import inspect
import traceback
from typing import Any, NamedTuple, NoReturn

from ..errors import CheckpointFixError, typed_like


class Way(NamedTuple):
    """How to go on without a part of a checkpoint."""

    aim: str
    in_megatron_lm: str
    in_bridge: str
    by_hand: str

    def __str__(self) -> str:
        # An optimizer is not told who loads it, and frameworks call either loop's loader.
        frames = traceback.walk_stack(inspect.currentframe())
        callers = {frame.f_globals.get("__name__") for frame, _ in frames}
        if "megatron.bridge.training.checkpointing" in callers:
            return f"To {self.aim}, set checkpoint.{self.in_bridge}"
        if "megatron.training.checkpointing" in callers:
            return f"To {self.aim}, pass {self.in_megatron_lm}"
        return f"To {self.aim}, {self.by_hand}"


NEW_OPTIMIZER = Way(
    "go on with a new optimizer and schedule",
    "--no-load-optim",
    "load_optim=False",
    "leave them out of the load, as --no-load-optim does, and call optimizer.reload_model_params()",
)
NEW_STREAMS = Way(
    "go on with new random streams", "--no-load-rng", "load_rng=False", "leave them out of the load"
)
NEW_RUN = Way(
    "start a new run from its weights", "--finetune", "finetune=True", "load the weights alone"
)


def refusal(problem: str, way: object, stocks: object = KeyError) -> CheckpointFixError:
    """`stocks` is the error that stock raises instead, or its class."""
    return typed_like(CheckpointFixError(f"{problem}. {way}"), stocks)


class Explained(dict[Any, Any]):
    """A copy of a dict for one function to read. It fails only where the dict itself would."""

    def __init__(self, content: dict[Any, Any], name: str, way: object) -> None:
        super().__init__(content)
        self._name, self._way = name, way

    def __missing__(self, key: object) -> NoReturn:
        raise refusal(f"{self._name} lacks {key!r}", self._way)

    def __reduce__(self) -> tuple[Any, ...]:  # Should a fork keep it, no checkpoint names us.
        return dict, (dict(self),)


def explained(content: Any, name: str, way: object) -> Any:
    """Other kinds of mapping may have defaults of their own."""
    return Explained(content, name, way) if type(content) is dict else content
