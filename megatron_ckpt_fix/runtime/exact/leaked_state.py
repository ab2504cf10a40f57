"""What some forks leave of rank 0's own optimizer state in the state that all ranks load."""

from collections.abc import Iterator
from typing import Any

from .. import kinds, log
from ..collectives import all_gather_nonempty
from ..trees import OF_MEGATRON, KeyPath, leaves
from .chains import FORMAT, State, chains_in, dict_at, parts_in

# These list a rank's pieces of each bucket by position, so no other rank's list is alike.
_BY_POSITION = ("dp_reshardable", "fully_sharded_bucket_space")


def drop_leaked_state(common: Any, template: Any) -> dict[KeyPath, set[float]]:
    """Returns the steps that it has dropped, by the place of their optimizer."""
    from megatron.core.dist_checkpointing.dict_utils import extract_matching_values

    steps = {}
    for path, optimizer in _optimizers(common, template):
        leaked = list(leaves(optimizer.get("param_state", {}), OF_MEGATRON))
        if any(place[-1:] not in (("step",), ("padding",)) for place, _ in leaked):
            continue  # Nothing else holds what such a fork keeps here.
        optimizer.pop("param_state", None)
        # A piece of padding has a filler of its own length in place of a step.
        counts = (v for place, v in leaked if place[-1] == "step" and not getattr(v, "ndim", 0))
        if found := set(map(float, counts)):
            steps[path] = found
        # A fork that leaves the padding flags plain expects them back. This rank has its own.
        if own := dict_at(template, (*path, "param_state")):
            flags, _ = extract_matching_values(own, lambda value: isinstance(value, bool))
            if flags:
                optimizer["param_state"] = flags
    return steps


def settle_leaked_steps(
    loaded: Any, leaked: dict[KeyPath, set[float]], together: bool, group: Any = None
) -> None:
    """The load takes the step from the groups, so they must hold what the parameters held.

    `together` says that all ranks of `group` are making this call, and so can agree.
    """
    if not leaked:
        return
    conflicts: set[float] = set()
    for path, steps in leaked.items():
        if not (groups := dict_at(loaded, (*path, "optimizer")).get("param_groups")):
            continue  # The load has not asked for this optimizer.
        steps = steps | {float(each["step"]) for each in groups if each.get("step") is not None}
        if len(steps) > 1:
            conflicts |= steps
        for each in groups:
            if each.get("step") != max(steps):  # A copy that nothing advances can only lag.
                each["step"] = int(max(steps))
    if together:
        conflicts = conflicts.union(*all_gather_nonempty(conflicts, group))
    if conflicts:
        log.warn(
            "the checkpoint's optimizer has different step counts in its parameters and its groups "
            f"({', '.join(f'{step:.0f}' for step in sorted(conflicts))}), as when an earlier "
            "resume has frozen one. All parameters go on from the highest, so this resume may not "
            "be exact. For the exact run, go back to before that resume",
            kinds.STATE,
        )


def _optimizers(common: State, template: State) -> Iterator[tuple[KeyPath, State]]:
    """The saved ones that this load asks for."""
    for path in chains_in(template):
        for place, part in parts_in(dict_at(common, path)).items():
            if part.get(FORMAT) in _BY_POSITION:
                yield path + place, part
