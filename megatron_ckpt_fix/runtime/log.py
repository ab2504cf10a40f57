"""Notes and warnings: logged on rank 0. In strict mode a warning is raised on every rank."""

import logging
import os
import sys

from . import settings
from .errors import CheckpointFixError

_logger = logging.getLogger("megatron_ckpt_fix")


def warn(message: str) -> None:
    """For a problem that every rank finds alike."""
    raise_if_strict(message)
    log_warning(message)


def raise_if_strict(message: str) -> None:
    if settings.strict():
        raise CheckpointFixError(f"{message} (an error, since {settings.STRICT} is set)")


def log_warning(message: str) -> None:
    if _is_first_rank() and _logger.isEnabledFor(logging.WARNING):
        # Straight to the handlers: Megatron-Bridge gives every logger a filter that drops warnings.
        _logger.callHandlers(_record(logging.WARNING, message))


def log_note(message: str) -> None:
    """Shown even where logging was never set up, unless our own logger's level says otherwise."""
    if _is_first_rank() and max(_logger.level, _logger.manager.disable + 1) <= logging.INFO:
        if _logger.hasHandlers():
            _logger.callHandlers(_record(logging.INFO, message))
        elif logging.lastResort:
            logging.lastResort.handle(_record(logging.INFO, message))


def _record(level: int, message: str) -> logging.LogRecord:
    text = f"megatron-ckpt-fix: {message}"
    return _logger.makeRecord(_logger.name, level, __file__, 0, text, (), None)


def _is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
