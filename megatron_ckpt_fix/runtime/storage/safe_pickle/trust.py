"""Decides which names a checkpoint may hold, and words the refusal."""

import os
import pickle
import threading
from collections.abc import Iterable, Set
from typing import Any

import torch

from ... import kinds, report, settings
from ...disk.allowlist import KNOWN, NESTING
from ...disk.pickle_scan import UNSEEN
from ...errors import CheckpointFixError, way_to_stock
from ...log import log_warning
from ...optimizer_names import OPTIMIZERS

_warned: set[str] = set()
_lock = threading.Lock()


class Untrusted(CheckpointFixError, pickle.UnpicklingError):
    """A pickle names something that is not on the allowlist."""

    names: frozenset[str] = frozenset()


def opted_out() -> bool:
    value = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "")
    return value.lower() in ("1", "y", "yes", "true")


def trusted_by_torch(name: str) -> Any:
    """What a weights-only load would take the name for, or None."""
    if (found := torch._weights_only_unpickler._get_allowed_globals().get(name)) is not None:
        return found
    for entry in torch.serialization.get_safe_globals():
        item, alias = entry if isinstance(entry, tuple) else (entry, None)
        if name == (alias or f"{item.__module__}.{item.__qualname__}"):
            return item
    return None


def untrusted(names: Iterable[str]) -> set[str]:
    if opted_out():
        return set()
    others = set(names).difference(KNOWN, OPTIMIZERS, NESTING, settings.allowed())
    return {name for name in others if trusted_by_torch(name) is None}


def refusal(where: object, names: Set[str], fix: str = "checkpoint-read-unchecked") -> Untrusted:
    kind = f" [{kinds.TRUST}]" if settings.strict(kinds.TRUST) else ""
    error = Untrusted(f"{where} was not loaded, since it {complaint(names, fix)}{kind}")
    error.names = frozenset(names)
    return error


def warn_of_placeholders(where: object, names: Set[str]) -> None:
    """Once for a file, which Megatron reads several times in one load."""
    if not names:
        return
    message = f"{where} has placeholders in its arguments or configs, since it {complaint(names)}"
    if settings.strict(kinds.TRUST):  # Raised as a refusal, which the load completes and shares.
        report.record("warning", kind=kinds.TRUST, message=message, raised=True)
        raise refusal(where, names)
    with _lock:
        if message not in _warned:
            _warned.add(message)
            log_warning(message, kinds.TRUST)


def complaint(names: Set[str], fix: str = "") -> str:
    """It ends with the line to copy."""
    other_way = f" {way_to_stock(fix)}." if fix else ""
    if UNSEEN in names:
        return (
            f"holds a pickle that cannot be inspected, and so could call anything.{other_way} "
            "If you trust it, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
        )
    line = ",".join(sorted({*settings.allowed(), *names}))
    shown = line if line.replace(",", "_").replace(".", "_").isidentifier() else ascii(line)
    return (
        f"names what is not on the allowlist: {', '.join(map(ascii, sorted(names)))}. A pickle can "
        f"call whatever it names.{other_way} If you trust it, set {settings.ALLOW}={shown}"
    )
