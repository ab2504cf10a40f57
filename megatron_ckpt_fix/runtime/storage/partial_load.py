"""A load that lacks keys with the user's permission. They keep the values that the job gave."""

import fnmatch
from typing import Any

from .. import console, settings
from ..collectives import all_gather_nonempty
from ..errors import CheckpointFixError
from ..paths import AnyPath
from ..trees import OF_MEGATRON, leaves
from .absent_keys import is_of_optimizer
from .load import errors_shared_for, load_continued


class PartialLoad:
    """Megatron loads `request` in place of the template, and `completed` puts the rest back."""

    def __init__(
        self, template: Any, checkpoint: AnyPath, strategy: Any, validating: bool, group: Any = None
    ) -> None:
        self.request = self._template = template
        self._kept: dict[int, Any] = {}
        patterns = settings.missing_allowed()
        # The zarr format of old releases loads its objects elsewhere.
        if not (patterns and getattr(strategy, "can_handle_sharded_objects", True)):
            return
        entries = [entry for _, entry in leaves(template, OF_MEGATRON)]
        with errors_shared_for(strategy, validating, group):
            absent = _absent_and_allowed(entries, patterns, checkpoint, strategy)
            _refuse_optimizer(absent, entries, checkpoint)
        _list(absent, checkpoint, validating, group)
        if absent:
            self._kept = {id(entry): entry.data for entry in absent}
            # It is flat, since an entry that left a list would move the ones behind it.
            self.request = {id(entry): entry for entry in entries if id(entry) not in self._kept}

    def completed(self, loaded: Any) -> Any:
        if not self._kept:
            return loaded
        from megatron.core.dist_checkpointing import dict_utils

        values = loaded | self._kept  # A lenient `strict` may have dropped other entries.
        got, _ = dict_utils.extract_matching_values(self._template, lambda e: id(e) in values)
        return dict_utils.dict_list_map_outplace(lambda entry: values[id(entry)], got)


def _absent_and_allowed(
    entries: list[Any], patterns: list[str], checkpoint: AnyPath, strategy: Any
) -> list[Any]:
    keys = {entry.key for entry in entries}
    keys = {key for key in keys if any(fnmatch.fnmatchcase(key, each) for each in patterns)}
    if keys:
        with load_continued():
            keys -= {stored.key for stored in strategy.load_sharded_metadata(checkpoint).values()}
    return [entry for entry in entries if entry.key in keys]


def _refuse_optimizer(absent: list[Any], entries: list[Any], checkpoint: AnyPath) -> None:
    """A load's template of it is uninitialised memory, and its step belongs to a whole group."""
    if not any(is_of_optimizer(entry.key) for entry in entries):
        return
    for entry in absent:
        if is_of_optimizer(entry.key) or getattr(entry.data, "requires_grad", False):
            raise CheckpointFixError(
                f"{checkpoint} lacks {entry.key}. {settings.ALLOW_MISSING} allows that for the "
                "model's weights, but the optimizer cannot be loaded in part. Leave it out with "
                "--finetune or --no-load-optim (in Bridge, pretrained_checkpoint or "
                "load_optim=False), or take it out of the state dict"
            )


def _list(absent: list[Any], checkpoint: AnyPath, validating: bool, group: Any) -> None:
    """Each key once. Where the ranks may be loading alone, each speaks for its main replicas."""
    from megatron.core.dist_checkpointing.mapping import is_main_replica

    keys = {entry.key for entry in absent if is_main_replica(entry.replica_id)}
    if validating:
        keys = keys.union(*all_gather_nonempty(keys, group))
    if keys:
        console.show_note(
            f"{checkpoint} lacks these keys, which keep their initial values as "
            f"{settings.ALLOW_MISSING} allows: {', '.join(sorted(keys))}",
            on_any_rank=not validating or (group is not None and group.rank() == 0),
        )
