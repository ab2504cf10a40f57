"""Keeps a save strategy from reusing its plan for a state dict with other contents."""

from typing import Any

from ..collectives import all_gather_nonempty

_CACHES = ("cached_central_plan", "cached_local_plan", "cached_global_metadata", "_metadata_cache")


def forget_outdated_plan(strategy: Any, pieces_by_key: dict[str, list[Any]]) -> None:
    if not strategy.use_cached_ckpt_structure:
        return
    layout = {
        key: [(p.global_shape, p.global_offset, getattr(p, "local_shape", None)) for p in pieces]
        for key, pieces in pieces_by_key.items()
    }
    changed = layout != getattr(strategy, "planned_layout", layout)
    strategy.planned_layout = layout
    # Planning is collective, so all ranks plan again or none does.
    if all_gather_nonempty(changed):
        strategy.validated_cache_reuse = False
        vars(strategy).update(dict.fromkeys(vars(strategy).keys() & _CACHES))
