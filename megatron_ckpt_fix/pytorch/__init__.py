"""Exact saves and resumes for FSDP2, DDP, compiled and plain modules. Needs no Megatron."""

from ._loading import Restored, load
from ._saving import save
from ._stale import stale_keys

__all__ = ["Restored", "load", "save", "stale_keys"]
