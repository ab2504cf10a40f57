"""Joins the helpers that a patched tree carries with the import's own."""

import sys
from types import ModuleType

from .engine.fix import VENDORED
from .runtime.errors import CheckpointFixError

# Each of the others may run on an unpatched megatron.core, so it has a copy too.
HOMES = ("megatron.core", "megatron.bridge", "nvidia_resiliency_ext.checkpointing")
_ERRORS = [f"{home}.{VENDORED}.errors" for home in HOMES]
_REGISTRIES = [f"megatron.core.{VENDORED}.{at}" for at in ("guard.participants", "participants")]
WATCHED = (*_ERRORS, *_REGISTRIES)

# Earlier releases put all helpers into one folder. `patch` removes these from a tree.
_FLAT = """
    allowlist archive buckets checked_load durable fingerprints formats fresh_state guard
    guard_record guard_resume guard_share guard_verdict host_copies imported in_place index journal
    layout leftovers live_state loop_progress mixed_dtypes native_adam neighbours null_step offload
    old_format optimizer_classes overwrites param_gather param_groups participants patched_reader
    permissions pickle_scan placeholders placement plain_layout plan_cache process_groups
    quantizer_factories random_streams rank_streams ranks read_ahead reading rebuilding
    restoring sealing shifted_state sidecar single_files staged_save stand_ins stored tensor_bytes
    tensor_reader tied_copies trackers trust unfinished unknown_names unpickling write_errors
    writers
"""
RETIRED_HELPERS = frozenset([*_FLAT.split(), "exact.formats", "guard.record_file"])


def share_state() -> None:
    """The tree's code calls our helpers from now on, but its own may have run, or be named."""
    for errors in filter(None, map(sys.modules.get, _ERRORS)):
        _share_errors(errors)
    for registry in filter(None, map(sys.modules.get, _REGISTRIES)):
        _share_participants(registry)


def _share_participants(registry: ModuleType) -> None:
    from .runtime.guard import participants

    theirs = vars(registry).get("_seen", participants._seen)
    if theirs is not participants._seen:
        participants._seen.update(theirs)
        vars(registry)["_seen"] = participants._seen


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
