"""A first save writes its shards in place. Until its commit, a staging folder marks them."""

from collections.abc import Collection

from ..paths import COMMON, CONFIG, FIRST_STAGING, INDEX, MANIFEST, SHARD, STAGING, is_sidecar


def is_written_in_place(name: str) -> bool:
    is_shared = name in (COMMON, INDEX, f"{INDEX}.tmp") or is_sidecar(name)
    return is_shared or bool(SHARD.search(name))


def is_unused(names: Collection[str]) -> bool:
    """Whether a folder with these entries has neither a checkpoint nor a trace of a save."""
    return not any(
        is_written_in_place(name) or name in (CONFIG, MANIFEST) or name.startswith(STAGING)
        for name in names
    )


def is_uncommitted(names: Collection[str]) -> bool:
    """Whether it holds a first save that is under way or was cut off, and no other checkpoint."""
    has_other = CONFIG in names or any(name.startswith("mp_rank_") for name in names)
    return not has_other and any(name.startswith(FIRST_STAGING) for name in names)
