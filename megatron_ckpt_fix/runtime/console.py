"""Writes our lines to the job's log, on rank 0."""

import logging
import os
import sys

_logger = logging.getLogger("megatron_ckpt_fix")


def show_warning(message: str, kind: str) -> None:
    if is_first_rank() and _logger.isEnabledFor(logging.WARNING):
        # Straight to the handlers: Megatron-Bridge gives every logger a filter that drops warnings.
        _logger.callHandlers(_record(logging.WARNING, f"{message} [{kind}]"))


def show_note(message: str, on_any_rank: bool = False) -> None:
    """Shown even where logging was never set up, unless our own logger's level says otherwise."""
    is_wanted = max(_logger.level, _logger.manager.disable + 1) <= logging.INFO
    if is_wanted and (on_any_rank or is_first_rank()):
        if _logger.hasHandlers():
            _logger.callHandlers(_record(logging.INFO, message))
        elif logging.lastResort:
            logging.lastResort.handle(_record(logging.INFO, message))


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def _record(level: int, message: str) -> logging.LogRecord:
    text = f"megatron-ckpt-fix: {message}"
    return _logger.makeRecord(_logger.name, level, __file__, 0, text, (), None)
