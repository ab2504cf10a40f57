"""For the loaders of Megatron-LM and Megatron-Bridge: the parts that a checkpoint may lack.

Each rank reads the same common state, so each comes to the same result without a collective.
"""

import sys
from typing import Any, NoReturn

import torch

from .. import kinds
from ..errors import CheckpointFixError
from ..log import log_warning, warn
from ..trees import leaves
from ..wording import some_of
from .absences import NEW_OPTIMIZER, NEW_RUN, NEW_STREAMS, explained, refusal

_FORMAT = "distrib_optim_sharding_type"
_PLAIN = "holds no state of a distributed optimizer. If a plain one saved it, resume with that"
_MEANINGS = {
    "optimizer": "the optimizer's state ('optimizer')",
    "opt_param_scheduler": "the learning-rate schedule ('opt_param_scheduler')",
    "model_parallel_size": "'checkpoint_version', or an argument of that old version",
    None: "the streams of the RNG tracker ('rng_tracker_states')",
}
_OWN_CONFIG = (
    "Restore that file. If Megatron-LM saved the checkpoint, move the file away instead, and the "
    "saved arguments are read"
)


def refuse_absent_optimizer(path: object) -> None:
    """In the loop's handler of a KeyError. One about a parameter is no part of the checkpoint."""
    error: Any = sys.exc_info()[1]
    key = next(iter(error.args), None)
    if isinstance(key, str) and not isinstance(error, CheckpointFixError):
        raise refusal(f"{path} lacks {_MEANINGS.get(key, repr(key))}", NEW_OPTIMIZER) from error


def refuse_absent_streams(path: object, state: dict[str, Any]) -> NoReturn:
    """In the loop's handler of a KeyError."""
    error: Any = sys.exc_info()[1]
    key = next(iter(error.args), None) if "rng_state" in state else "rng_state"
    what = _MEANINGS.get(key, f"the random state {key!r}")
    raise CheckpointFixError(f"{path} lacks {what}. {NEW_STREAMS}") from None


def refuse_absent_iteration(path: object) -> NoReturn:
    raise CheckpointFixError(f"{path} lacks its iteration ('iteration'). {NEW_RUN}") from None


def refuse_absent_config() -> NoReturn:
    raise CheckpointFixError(
        "the checkpoint has neither a run_config.yaml nor Megatron-LM's 'args', so its parallel "
        "layout is unknown. Copy run_config.yaml into its folder from another iteration of that run"
    )


def require_argument(saved: object, name: str) -> None:
    if not hasattr(saved, name):
        what = _MEANINGS.get(name, f"the argument {name!r} in its 'args'")
        raise refusal(f"the checkpoint lacks {what}", NEW_RUN, AttributeError)


def check_chunks(state: dict[str, Any], count: int, path: object) -> None:
    """The legacy format has one entry for each virtual pipeline stage, under other names."""
    way = "Load it with the virtual pipeline size that saved it"
    if count == 1 and "model" not in state:
        raise refusal(f"{path} lacks the weights ('model')", way)
    if count > 1 and "model" in state and not any(f"model{i}" in state for i in range(count)):
        warn(f"{path} lacks 'model0', so no weights are loaded. {way}", kinds.STATE)


def with_stored_format(metadata: Any, common: dict[str, Any], path: object) -> Any:
    """Where the content metadata does not name the optimizer's format, its own state does."""
    if _FORMAT in (common.get("content_metadata") or {}):
        return metadata
    for at, name in leaves(common.get("optimizer", {})):
        if at[-1:] == ("param_state_sharding_type",):
            return {**metadata, _FORMAT: name}
    way = f"It {_PLAIN}. {NEW_OPTIMIZER}"
    return metadata if _FORMAT in metadata else explained(metadata, str(path), way)


def require_parameter_file(state: dict[str, Any], path: object) -> None:
    """Only one rank of each data-parallel group would find that the file is not there."""
    paths = (at for at, _ in leaves(state.get("optimizer", {})))
    if any("state" in at or "fp32_from_fp16_params" in at for at in paths):
        raise refusal(f"{path} {_PLAIN}", NEW_OPTIMIZER, FileNotFoundError)


def require_entry_for_each(rng_state: Any, ranks: int) -> None:
    """With `data_parallel_random_init`. Only the later ranks would fail."""
    if isinstance(rng_state, list) and len(rng_state) < ranks:
        raise refusal(
            f"the checkpoint's 'rng_state' is for {len(rng_state)} of the {ranks} data-parallel "
            "ranks that data_parallel_random_init asks for",
            NEW_STREAMS,
            IndexError,
        )


def warn_of_unsaved_streams(path: object) -> None:
    problem = "was saved without its random state, so dropout and sampling may differ"
    warn(f"{path} {problem}. {NEW_STREAMS}", kinds.STATE)


def warn_of_unsaved_optimizer(path: object) -> None:
    problem = "was saved without its optimizer, so the moments and the schedule start again"
    warn(f"{path} {problem}. {NEW_OPTIMIZER}", kinds.STATE)


def warn_of_unsaved_loader(folder: object, iteration: int) -> None:
    """Only the ranks that have a data loader come here, so this must not raise."""
    if iteration:
        log_warning(
            f"{folder} holds no state of the data loader for iteration {iteration}, so it starts "
            "from its first samples again. Set dataset.dataloader_load to where that was saved",
            kinds.DATA,
        )


def warn_of_unloaded_weights(module: Any, saved: dict[str, Any], path: object) -> None:
    """Each pipeline stage has its own, so this must not raise."""
    missing = module.state_dict().keys() - saved.keys()
    if names := [name for name in missing if "_extra_state" not in name]:
        log_warning(f"{path} lacks {some_of(names)}, so the initial values stay", kinds.STATE)


def warn_of_lost_position(state: dict[str, Any], iteration: int) -> None:
    """Without a train state. Unlike Megatron-LM, Bridge does not work the count out again."""
    if iteration and not hasattr(state.get("args"), "consumed_train_samples"):
        warn(
            "the checkpoint has no train_state.pt and no 'args' that count the consumed samples, "
            f"so iteration {iteration} goes on with the first samples again. {NEW_RUN}",
            kinds.DATA,
        )


def explained_config(config: Any, path: object) -> Any:
    name = f"the run_config.yaml of {path}"
    if type(config) is dict:
        config = {k: explained(v, f"{k!r} in {name}", _OWN_CONFIG) for k, v in config.items()}
    return explained(config, name, _OWN_CONFIG)


def completed_train_state(state: Any) -> Any:
    """Later releases no longer save these flags, which the data loaders set again anyway."""
    flags = {name: torch.tensor(False) for name in ("do_train", "do_valid", "do_test")}
    return explained(flags | state, "the checkpoint's train state", NEW_RUN)
