"""The names of a model's state, as they would be without any wrapper."""

from collections.abc import Collection, Iterable

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..runtime.errors import CheckpointFixError
from ..runtime.wording import some_of

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
Prefixes = str | Iterable[str]


def unwrapped_name(model: torch.nn.Module, key: str) -> str:
    kept = []
    module: torch.nn.Module | None = model
    for part in key.split("."):
        while module is not None and part not in _WRAPPED and (inner := _inside(module)):
            module = inner  # Activation checkpointing leaves itself out of the keys.
        is_parallel = isinstance(module, DistributedDataParallel | DataParallel)
        if not (part in _WRAPPED or (is_parallel and part == "module")):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    is_parallel = isinstance(model, DistributedDataParallel | DataParallel)
    inner = model._modules["module"] if is_parallel else _inside(model)
    return model if inner is None else unwrapped(inner)


def renaming(saved: Collection[str], live: Collection[str]) -> dict[str, str]:
    """For names that another program saved with their wrappers."""
    names = {key: ".".join(p for p in key.split(".") if p not in _WRAPPED) for key in saved}
    if _all_in_module(names.values()) and not _all_in_module(live):
        names = {key: name.removeprefix("module.") for key, name in names.items()}
    return names if len(set(names.values())) == len(names) else {key: key for key in saved}


def under(prefixes: Prefixes, names: Collection[str], option: str) -> set[str]:
    """A prefix ends at a dot, so that `layers.1` does not take in `layers.10`."""
    found: set[str] = set()
    for prefix in [prefixes] if isinstance(prefixes, str) else prefixes:
        stem = str(prefix).strip().rstrip(".")
        if not (matches := {n for n in names if n == stem or n.startswith(f"{stem}.")}):
            raise CheckpointFixError(
                f"{option}={prefix!r} matches no name. Give a name up to one of its dots, without "
                f"wrappers, as in {some_of(names)}"
            )
        found |= matches
    return found


def _inside(module: torch.nn.Module) -> torch.nn.Module | None:
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)


def _all_in_module(names: Iterable[str]) -> bool:
    return all(name.startswith("module.") for name in names)
