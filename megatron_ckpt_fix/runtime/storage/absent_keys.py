"""The errors of a load that asks for other keys than the checkpoint has."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from .. import settings
from ..errors import CheckpointFixError, typed_like
from ..paths import AnyPath
from ..trees import OF_MEGATRON, leaves
from ..wording import counted, some_of
from .load import errors_shared_for, folder_being_loaded, sharing_errors

# Megatron asks for these even where they hold nothing, and a fork may go on without them.
_OFTEN_EMPTY = "_extra_state", "rerun_state_machine"
_RANDOM = "rng_state"  # Each module of a multimodal model adds its name to this key.
_SHARD = "/shard_"  # In the index, each shard of an object has a key of its own.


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


@contextlib.contextmanager
def naming_mismatches(
    checkpoint: AnyPath,
    template: Any,
    of_all_ranks: Any,
    stored: Any,
    strict: Any,
    strategy: Any,
    validating: bool,
    group: Any = None,
) -> Iterator[None]:
    """Around Megatron's comparison of the keys. Whether they may differ is its decision."""
    if getattr(strict, "value", strict) not in ("raise_unexpected", "raise_all"):
        yield
        return
    with errors_shared_for(strategy, validating, group):
        try:
            yield
        except Exception as error:
            has = {entry.key for entry in stored.values()}
            asked = {entry.key for _, entry in leaves(template, OF_MEGATRON)}
            if "Unexpected keys" in str(error) and asked - has:
                raise typed_like(_refusal(asked - has, checkpoint), error) from error
            unasked = has - {entry.key for entries in of_all_ranks or () for entry in entries}
            if "Missing keys" in str(error) and unasked:
                raise typed_like(_refusal_of_surplus(unasked, checkpoint), error) from error
            raise


def is_of_optimizer(key: str) -> bool:
    return "optimizer" in key.split(".")[:-1]


def _absent(planner: Any) -> list[str]:
    """An object of which no shard is there is named as a pattern would match it."""
    stored = planner.metadata.state_dict_metadata.keys()
    absent = planner.state_dict.keys() - stored
    objects = {key.partition(_SHARD)[0] for key in stored} if absent else ()
    return sorted(
        {key if (name := key.partition(_SHARD)[0]) in objects else name for key in absent}
    )


def _refusal(keys: Collection[str], checkpoint: AnyPath | None = None) -> CheckpointFixError:
    advice = " ".join(dict.fromkeys(map(_advice, sorted(keys))))
    return CheckpointFixError(
        f"{checkpoint or folder_being_loaded() or 'the checkpoint'} lacks "
        f"{counted(len(keys), 'key')} that the job asks for: {some_of(keys)}. {advice}"
    )


def _refusal_of_surplus(keys: Collection[str], checkpoint: AnyPath) -> CheckpointFixError:
    reasons = "".join(dict.fromkeys(map(_why_unasked, sorted(keys))))
    return CheckpointFixError(
        f"{checkpoint} has {counted(len(keys), 'key')} that the job does not ask for, which "
        f"raise_all forbids: {some_of(keys)}. {reasons}To load without them, use raise_unexpected "
        "(--dist-ckpt-strictness, or dist_ckpt_strictness in Bridge)."
    )


def _why_unasked(key: str) -> str:
    if is_of_optimizer(key):
        return "--finetune and --no-load-optim leave out the optimizer's state. "
    if _RANDOM in key:
        return "--finetune, --no-load-rng and another parallel layout leave out the random state. "
    return ""


def _advice(key: str) -> str:
    if is_of_optimizer(key):
        return (
            "The optimizer's state was not saved, or is of another optimizer, precision, format or "
            "parallel layout. Resume with the settings that saved it (`megatron-ckpt-fix inspect` "
            "shows them), or leave the optimizer out (--no-load-optim, or load_optim=False in "
            "Bridge). For another layout, `megatron-ckpt-fix convert` can write a copy."
        )
    if _RANDOM in key:
        return (
            "The random state was not saved, or is of another parallel layout. To go on without "
            "it, use --no-load-rng, or load_rng=False in Bridge."
        )
    if _SHARD in key:
        return (
            "An object that was saved for another number of shards counts as absent. Resume with "
            "the model and the parallel layout that saved it."
        )
    return (
        "If the model has new parts that should keep their initial values, give their keys in "
        f"{settings.ALLOW_MISSING}, where * stands for any text."
    )
