"""The distributed optimizer's format, where the caller has chosen none or a retired one."""

from typing import Any

from ..errors import CheckpointFixError, megatrons_error, typed_like, way_to_stock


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
