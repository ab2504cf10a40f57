"""Joins the helpers that a patched tree carries with the import's own."""

import sys
from types import ModuleType

from .engine.fix import VENDORED
from .runtime.errors import CheckpointFixError

# Each of the others may run on an unpatched megatron.core, so it has a copy too.
HOMES = ("megatron.core", "megatron.bridge", "nvidia_resiliency_ext.checkpointing")
_ERRORS = [f"{home}.{VENDORED}.errors" for home in HOMES]
_REGISTRY = f"megatron.core.{VENDORED}.participants"
WATCHED = (*_ERRORS, _REGISTRY)


def share_state() -> None:
    """The tree's code calls our helpers from now on, but its own may have run, or be named."""
    for errors in filter(None, map(sys.modules.get, _ERRORS)):
        _share_errors(errors)
    if hasattr(theirs := sys.modules.get(_REGISTRY), "_seen"):
        from .runtime import participants

        if vars(theirs)["_seen"] is not participants._seen:
            participants._seen.update(vars(theirs)["_seen"])
            vars(theirs)["_seen"] = participants._seen


def _share_errors(errors: ModuleType) -> None:
    theirs = getattr(errors, "CheckpointFixError", CheckpointFixError)
    if theirs.__module__ != errors.__name__:
        return
    for kind in set(theirs.__subclasses__()) - {CheckpointFixError}:
        kind.__bases__ = tuple(CheckpointFixError if b is theirs else b for b in kind.__bases__)
    # For a handler that took their class before the import.
    if not issubclass(CheckpointFixError, theirs):
        CheckpointFixError.__bases__ += (theirs,)
    for name, module in list(sys.modules.items()):
        is_helper = name.startswith(f"{errors.__package__}.")
        if is_helper and vars(module).get("CheckpointFixError") is theirs:
            vars(module)["CheckpointFixError"] = CheckpointFixError
