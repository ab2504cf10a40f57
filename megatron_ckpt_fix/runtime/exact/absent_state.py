"""Explains what an optimizer or a scheduler did not find in the state that it was given."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import kinds
from ..collectives import failing_together
from ..errors import CheckpointFixError
from ..log import warn
from .absences import NEW_OPTIMIZER, explained, refusal
from .param_groups import marks_of, was_saved

_STATE = "the checkpoint's optimizer state"
_PRECISION = "Resume with the precision of weights and gradients, and the stages, that saved it"
_FORM = "Resume with the precision and the use_distributed_optimizer that saved it"
_RULE = "Resume with the optimizer that saved it, such as Adam or SGD"
_SCALER = "the loss scaler's state", "If it was saved with a fixed loss_scale, resume with that"
# By the key that a loader fails on, which may be the older spelling of the one that it wants.
_MEANINGS = {
    "optimizer": ("'optimizer'", _FORM),
    "optimizer_state_dict": ("'optimizer'", _FORM),
    "state": ("'state', the moments of a plain optimizer", _FORM),
    "param_groups": ("'param_groups'", _FORM),
    "param_state_sharding_type": ("'param_state_sharding_type'", _FORM),
    "fp32_from_fp16": ("'fp32_from_fp16_params', the master weights", _FORM),
    "param": ("'param', the master weights", _FORM),
    "exp_avg": ("'exp_avg', Adam's first moments", _RULE),
    "exp_avg_sq": ("'exp_avg_sq', Adam's second moments", _RULE),
    "step": ("'step', the count of Adam's updates", _RULE),
    **{
        key: (f"{key!r} in {_SCALER[0]}", _SCALER[1])
        for key in ("scale", "growth_tracker", "hysteresis_tracker")
    },
}
# What Megatron and torch say when the groups do not pair up.
_OF_GROUPS = "parameter group", "not found in param_group"


@contextlib.contextmanager
def absences_named(optimizer: Any, state: Any) -> Iterator[None]:
    """It acts only once the load has failed, so whatever a fork tolerates still loads."""
    try:
        yield
    except (KeyError, ValueError, AssertionError, TypeError) as error:
        if isinstance(error, CheckpointFixError) or not (why := _why(error, optimizer, state)):
            raise
        raise refusal(why, NEW_OPTIMIZER, error) from error


def explained_schedule(state: Any) -> Any:
    return explained(state, "the checkpoint's learning-rate schedule", NEW_OPTIMIZER)


def warn_of_new_scale(scaler: Any, state: dict[str, Any]) -> None:
    """A fixed scale has no state to lose."""
    if "grad_scaler" not in state and scaler and scaler.state_dict():
        warn(
            f"{_STATE} lacks 'grad_scaler', so the loss scale starts again from its initial value. "
            "For an exact resume, use the precision and loss_scale that saved it",
            kinds.STATE,
        )


def require_gathered_dtypes(optimizer: Any, state: Any) -> None:
    """One rank holds the state, and the others would wait for its scatter. They all call this."""
    with failing_together(optimizer.data_parallel_group_gloo):
        for index, buffers in enumerate(optimizer.gbuf_ranges if state else ()):
            for dtype in buffers:
                if dtype not in state.get(index, ()):
                    problem = f"{_STATE} lacks buffer {index} with dtypes {dtype}. {_PRECISION}"
                    raise refusal(problem, NEW_OPTIMIZER)


def _why(error: Exception, optimizer: Any, state: Any) -> str | None:
    """None for an error that is not about something absent."""
    if not state:
        return "the checkpoint holds no optimizer state"
    if not isinstance(state, dict):
        return None
    groups = state.get("param_groups") or (state.get("optimizer") or {}).get("param_groups", ())
    if groups and not any(map(was_saved, groups)):
        return f"{_STATE} lacks 'param_groups'. {_FORM}"
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    if isinstance(error, AssertionError) and "param_state" in state:
        key = None if "param_state_sharding_type" in state else "param_state_sharding_type"
    if isinstance(key, str | tuple) and "torch" in str(key):
        return f"{_STATE} lacks the buffer with dtypes {key}. {_PRECISION}"
    if isinstance(key, tuple) or any(words in str(error) for words in _OF_GROUPS):
        return _other_groups(optimizer.param_groups, groups)
    if key in _MEANINGS:
        return "{} lacks {}. {}".format(_STATE, *_MEANINGS[key])
    return f"{_STATE} lacks {key!r}" if isinstance(key, str | int) else None


def _other_groups(live: list[dict[str, Any]], groups: list[dict[str, Any]]) -> str:
    saved = [marks_of(group) for group in groups]
    absent = [marks for marks in map(marks_of, live) if marks not in saved]
    found = f"lacks the parameter group with {absent[0]}" if absent else "is of other parameters"
    return (
        f"{_STATE} {found}. Its groups are: {'; '.join(saved[:5])}. Resume with the trained "
        "parameters, weight decay and learning-rate overrides that saved it"
    )
