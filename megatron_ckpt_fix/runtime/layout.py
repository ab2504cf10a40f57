"""The names of a checkpoint's files, and which paths are on a file system."""

import os
import re

AnyPath = str | os.PathLike[str]

CONFIG = "metadata.json"
INDEX = ".metadata"
COMMON = "common.pt"
COMMON_KEY = "common_state/shard_0_1"  # Where later releases keep what common.pt held.
MANIFEST = "integrity.json"
SIDECAR = "ckpt_fix.json"
GUARD = "ckpt_guard.json"
TRACKER = "latest_checkpointed_iteration.txt"
SHARD = re.compile(r"__(\d+)_\d+\.distcp$")  # The number is the writing rank's.
TEMPORARY = ".ckpt-fix."
STAGING = f"{TEMPORARY}staging-"


def is_local(path: object) -> bool:
    """False for an object store's address, even after `Path` has dropped one of its slashes."""
    return bool(path) and not re.match(r"[A-Za-z][\w+.-]+:/", str(path))


def is_plain_name(name: object) -> bool:
    """A name that a checkpoint gives must not lead out of its folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\0"} & set(name)
