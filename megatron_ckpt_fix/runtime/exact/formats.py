"""Differences between the distributed optimizer's checkpoint formats."""

import re
from typing import Any

import torch

from ..errors import CheckpointFixError, megatrons_error, typed_like, way_to_stock

_DTYPE_IN_KEY = re.compile(r"\.dtype_(?:param_torch:(\w+)|\(torch\.(\w+), torch\.\w+\))\.")


def supported_format(chosen: str, metadata: dict[str, Any]) -> str:
    """Megatron still defaults to a format that it can no longer save or load."""
    if chosen != "fully_sharded_model_space":
        return chosen
    if "distrib_optim_sharding_type" not in metadata:
        return "fully_reshardable"
    refusal = CheckpointFixError(
        "this Megatron cannot save or load optimizer state as fully_sharded_model_space. Save as "
        "fully_reshardable or dp_reshardable. For an old checkpoint, load the copy that "
        "`megatron-ckpt-fix convert CKPT OUT` writes, or the weights alone (--no-load-optim). "
        + way_to_stock("default-format-unsupported")
    )
    raise typed_like(refusal, megatrons_error())


def as_stored_master(state: dict[str, Any], loaded: torch.Tensor) -> torch.Tensor:
    """The gathered formats keep int16 remainders as fp32, which holds each of them exactly."""
    if state.get("master_param", loaded).dtype != torch.int16 or loaded.dtype == torch.int16:
        return loaded
    remainders = loaded.to(torch.int16)
    if not torch.equal(remainders.to(loaded.dtype), loaded):
        raise CheckpointFixError(
            "the checkpoint holds whole master weights, but this optimizer keeps only their low "
            "16 bits. Resume with store_param_remainders=False. "
            + way_to_stock("int16-remainders-become-fp32")
        )
    return remainders


def use_stored_dtype_keys(template: Any, common_state: dict[str, Any], path: object) -> None:
    """Spell each bucket's dtype as the checkpoint does. Its version stamp may be too low."""
    from megatron.core.dist_checkpointing import load_tensors_metadata
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    if common_state.get("checkpoint_version", 0) >= 3.1:
        return
    pieces = [p for p in nested_values(template) if _DTYPE_IN_KEY.search(getattr(p, "key", ""))]
    stored = {_neutral(key): key for key in load_tensors_metadata(str(path))} if pieces else {}
    for piece in pieces:
        piece.key = stored.get(_neutral(piece.key), piece.key)


def _neutral(key: str) -> str:
    return _DTYPE_IN_KEY.sub(lambda match: f".{match[1] or match[2]}.", key)
