"""The low 16 bits of master weights, which the precision-aware optimizer keeps."""

from typing import Any

import torch

from ..errors import CheckpointFixError, way_to_stock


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
