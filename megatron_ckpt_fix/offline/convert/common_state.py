"""Writes the common state anew, with changes. A worker does that, since it reads pickles."""

from collections.abc import Callable

from ...runtime.paths import COMMON
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..workers import isolated
from .optimizers import State, unwrapped
from .pickling import dump, load
from .shards import Rewritten
from .tensors import Unconvertible


def rewritten(checkpoint: Checkpoint, change: Callable[[State], None]) -> Rewritten:
    def rewrite(item: Item) -> Rewritten:
        whole = load(checkpoint, item)
        common = whole if item.file == COMMON else unwrapped(whole, item.key)
        if not isinstance(common, dict):
            raise Unconvertible("its common state is not a dict")
        change(common)
        pickled, storages = dump(whole)
        return Rewritten(pickled, [(each.item, each.record) for each in storages if each.item])

    return isolated(rewrite, checkpoint.common)
