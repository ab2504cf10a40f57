"""The unmodified source of everything that the fixes edit, in each supported release."""

import sys
from collections.abc import Collection
from pathlib import Path

from megatron_ckpt_fix.engine.folder import Folder
from megatron_ckpt_fix.fixes import FIXES

from . import releases

PACKAGES = {package for fix in FIXES for package in fix.packages}


def wheels_of(release: str, packages: Collection[str] = PACKAGES) -> dict[str, Folder]:
    """That megatron-core and the wheels that go with it, if they can hold one of `packages`."""
    roots = []
    if {"megatron.core", "megatron.training"}.intersection(packages):
        roots.append(releases.unpack_source(sys.executable, release))
    if "megatron.bridge" in packages and release in releases.BRIDGE:
        roots.append(releases.unpack_bridge_source(sys.executable, release))
    if "nvidia_resiliency_ext.checkpointing" in packages and release in releases.RESILIENCY:
        roots.append(releases.unpack_resiliency_source(sys.executable, release))
    return {" ".join(root.name.rsplit("-", 1)): tree_at(root) for root in roots}


def tree_at(root: Path) -> Folder:
    held = (name for name in PACKAGES if root.joinpath(*name.split("."), "__init__.py").is_file())
    return Folder(root, dict.fromkeys(held, "."))
