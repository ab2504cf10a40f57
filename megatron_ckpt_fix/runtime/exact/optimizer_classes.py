"""Lets a weights-only load read the optimizer classes that CPU offload put in checkpoints."""

import contextlib
from collections.abc import Iterator

import torch

from ..optimizer_names import OPTIMIZERS, class_or_name


@contextlib.contextmanager
def optimizer_classes_allowed() -> Iterator[None]:
    """A class that this process has not imported loads as its name: nothing ever calls it."""
    # On leaving, torch removes what it was given, even what the user had allowed before.
    already = torch.serialization.get_safe_globals()
    entries = [(class_or_name(name), name) for name in OPTIMIZERS]
    with torch.serialization.safe_globals([entry for entry in entries if entry not in already]):
        yield
