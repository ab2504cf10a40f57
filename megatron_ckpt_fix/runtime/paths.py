"""The names of a checkpoint's files, and which paths are on a file system."""

import fnmatch
import functools
import os
import re
import sys
from typing import Any

AnyPath = str | os.PathLike[str]

CONFIG = "metadata.json"
INDEX = ".metadata"
COMMON = "common.pt"
COMMON_KEY = "common_state/shard_0_1"  # Where later releases keep what common.pt held.
MANIFEST = "integrity.json"
SIDECAR = "ckpt_fix.json"
GUARD = "ckpt_guard.json"
ANCESTRY = "ckpt_ancestry.json"
SIDECARS = (SIDECAR, GUARD, ANCESTRY)
LAYOUT_MAP = "ckpt_map.{}.json"  # One for each shard of each optimizer.
TRAIN_STATE = "train_state.pt"
RUN_CONFIG = "run_config.yaml"
# In a run's folder:
TRACKER = "latest_checkpointed_iteration.txt"
LATEST_TRAIN_STATE = f"latest_{TRAIN_STATE}"
HEAD = "ckpt_head.json"
NON_PERSISTENT = "non_persistent"
SHARD = re.compile(r"__(\d+)_\d+\.distcp$")  # The number is the writing rank's.
TEMPORARY = ".ckpt-fix."
STAGING = f"{TEMPORARY}staging-"
FIRST_STAGING = f"{STAGING}first-"  # Of a save into an unused folder.


def is_layout_map(name: str) -> bool:
    return fnmatch.fnmatchcase(name, LAYOUT_MAP.format("*"))


def is_sidecar(name: str) -> bool:
    """Whether it is one of the files that we add to a checkpoint."""
    return name in SIDECARS or is_layout_map(name)


def is_local(path: object) -> bool:
    """False for an object store's address, and for a path that multi-storage-client maps to one."""
    if not path or re.match(r"[A-Za-z][\w+.-]+:/", str(path)):  # `Path` drops one of the slashes.
        return False
    client = storage_client()
    if client is None:
        return True
    # We hand real paths back to Megatron, so those must not be mapped either.
    spellings = {str(path), os.path.realpath(str(path))}
    return not any(_is_mapped(client, os.environ.get("MSC_CONFIG"), each) for each in spellings)


def storage_client() -> Any:
    """multi-storage-client (MSC), if Megatron sends its files through it. Imports neither."""
    module = sys.modules.get("megatron.core.msc_utils")
    feature: Any = getattr(module, "MultiStorageClientFeature", None)
    return feature.import_package() if feature and feature.is_enabled() else None


@functools.lru_cache(maxsize=256)
def _is_mapped(client: Any, config_file: str | None, path: str) -> bool:
    # A mapped prefix ends in a slash, and the folder may be that very prefix.
    storage, _ = client.resolve_storage_client(os.path.join(path, ""))
    return not storage.is_default_profile()


def is_plain_name(name: object) -> bool:
    """A name that a checkpoint gives must not lead out of its folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\0"} & set(name)
