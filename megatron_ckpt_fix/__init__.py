"""Importing this package turns on every checkpoint fix, before or after Megatron is imported."""

from ._activation import apply, revert, status
from ._activation import started_as_command as _started_as_command
from .runtime.errors import CheckpointFixError
from .runtime.settings import allow_globals

__all__ = ["CheckpointFixError", "allow_globals", "apply", "revert", "status"]

if not _started_as_command():
    apply()
