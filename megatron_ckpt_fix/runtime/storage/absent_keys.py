"""The error of a load that asks for keys which the checkpoint does not have."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from .. import settings
from ..errors import CheckpointFixError, typed_like
from ..wording import counted, some_of
from .load import folder_being_loaded, sharing_errors

# Megatron asks for these even where they hold nothing, and a fork may go on without them.
_OFTEN_EMPTY = "_extra_state", "rerun_state_machine"


@contextlib.contextmanager
def naming_absent_keys(planner: Any) -> Iterator[None]:
    """Around a step of the planner. Whether a key may be absent is its decision, on a fork too."""
    with sharing_errors():
        try:
            yield
        except (KeyError, RuntimeError) as error:
            absent = _absent(planner)
            if not any(key in str(error) for key in absent):
                raise
            # Its text lists every key of the checkpoint, and would bury ours.
            raise typed_like(_refusal(absent), error) from None
        if settings.missing_allowed():  # Then the user has said which keys those are.
            absent = [key for key in _absent(planner) if not any(w in key for w in _OFTEN_EMPTY)]
            if absent:
                raise _refusal(absent)


def is_of_optimizer(key: str) -> bool:
    return "optimizer" in key.split(".")[:-1]


def _absent(planner: Any) -> list[str]:
    return sorted(planner.state_dict.keys() - planner.metadata.state_dict_metadata.keys())


def _refusal(keys: Collection[str]) -> CheckpointFixError:
    return CheckpointFixError(
        f"{folder_being_loaded() or 'the checkpoint'} lacks {counted(len(keys), 'key')} that the "
        f"job asks for: {some_of(keys)}. {' '.join(dict.fromkeys(map(_advice, keys)))}"
    )


def _advice(key: str) -> str:
    if is_of_optimizer(key):
        return (
            "The optimizer's state was not saved, or is of another optimizer, format or parallel "
            "layout. Resume with the settings that saved it (`megatron-ckpt-fix inspect` shows "
            "them), or leave the optimizer out (--no-load-optim, or load_optim=False in Bridge)."
        )
    if key.startswith("rng_state"):
        return (
            "The random state was not saved, or is of another parallel layout. To go on without "
            "it, use --no-load-rng, or load_rng=False in Bridge."
        )
    if "/shard_" in key and "_extra_state" not in key:
        return "An object that was saved for another number of shards counts as absent."
    return (
        "If the model has new parts that should keep their initial values, give their keys in "
        f"{settings.ALLOW_MISSING}, where * stands for any text."
    )
