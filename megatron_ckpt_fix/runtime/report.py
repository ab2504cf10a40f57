"""Warnings: logged on rank 0, or raised on every rank in strict mode."""

import logging
import os
import sys

from . import settings
from .errors import CheckpointFixError

_logger = logging.getLogger("megatron_ckpt_fix")


def warn(message: str) -> None:
    """For a finding that every rank makes alike."""
    raise_if_strict(message)
    log_warning(message)


def raise_if_strict(message: str) -> None:
    if settings.strict():
        raise CheckpointFixError(f"{message} (an error, since {settings.STRICT} is set)")


def log_warning(message: str) -> None:
    if _is_first_rank() and _logger.isEnabledFor(logging.WARNING):
        text = f"megatron-ckpt-fix: {message}"
        record = _logger.makeRecord(_logger.name, logging.WARNING, __file__, 0, text, (), None)
        # Straight to the handlers: Megatron-Bridge gives every logger a filter that drops warnings.
        _logger.callHandlers(record)


def _is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
