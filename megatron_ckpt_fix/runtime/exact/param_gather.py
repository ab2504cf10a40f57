"""Completes the all-gather of weights that overlap leaves for the next forward pass."""

from typing import Any

import torch

from .. import kinds
from ..log import warn


@torch.no_grad()
def finish_param_gather(distributed: Any) -> None:
    config = distributed.ddp_config
    has_fsdp = any(getattr(config, f"use_{kind}_fsdp", False) for kind in ("megatron", "custom"))
    if has_fsdp or not config.overlap_param_gather:
        return
    for chunk in distributed.model_chunks:
        groups = [*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups]
        if all(g.param_gather_dispatched and g.param_gather_handle is None for g in groups):
            continue
        if getattr(config, "reuse_grad_buf_for_mxfp8_param_ag", False):  # It may hold gradients.
            warn(
                "the weights being saved lag by one update: gather the parameters before a save",
                kinds.STATE,
            )
        else:
            chunk.start_param_sync(force_sync=True)
