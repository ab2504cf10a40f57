"""Pairs an optimizer's parameter groups with the saved ones."""

from collections import defaultdict
from typing import Any

from .. import kinds
from ..group_kinds import KIND, Group, kind_of, setting_of
from ..log import warn

_BOUNDS = ("max_lr", "min_lr")
_MARKS = (*_BOUNDS, "start_wd", "end_wd", "name")


def saved_counterparts(live: list[Group], saved: list[Group]) -> dict[int, Group]:
    """The saved group for each live index. Groups of one kind pair up by their order.

    Where the numbers of a kind differ, the model has changed, and Megatron's matching decides.
    """
    saved_by_kind = by_kind(saved)
    pairs: dict[int, Group] = {}
    for kind, indices in by_kind(live).items():
        candidates = [saved[other] for other in saved_by_kind[kind]]
        if len(indices) == len(candidates):
            ordered = _in_order_of([live[index] for index in indices], candidates)
            pairs.update(zip(indices, ordered, strict=True))
    return pairs


def by_kind(groups: list[Group]) -> dict[tuple[Any, ...], list[int]]:
    indices = defaultdict(list)
    for index, group in enumerate(groups):
        indices[kind_of(group)].append(index)
    return indices


def was_saved(group: Group) -> bool:
    """A sharded load gives back the template's `params` even where the checkpoint has no group."""
    return "lr" in group


def marks_of(group: Group) -> str:
    """What tells a group from the others, for a message."""
    values = {key: setting_of(group, key) for key in (*KIND, *_MARKS, "optimizer")}
    return ", ".join(f"{k} {v}" for k, v in values.items() if v is not None and v is not False)


def with_groups_like(live: list[Group], state_dict: dict[str, Any]) -> dict[str, Any]:
    """`state_dict` with the saved group of each live one, in their order, if each has one."""
    pairs = saved_counterparts(live, state_dict["optimizer"]["param_groups"])
    if len(pairs) < len(live):
        return state_dict
    groups = [pairs[index] for index in range(len(live))]
    return {**state_dict, "optimizer": {**state_dict["optimizer"], "param_groups": groups}}


def keep_configured_rates(wrapper: Any) -> None:
    """Have later loads keep this job's learning-rate bounds."""
    wrapper.keeps_configured_rates = True
    for part in getattr(wrapper, "chained_optimizers", ()):
        keep_configured_rates(part)


def agree_on_rates(wrapper: Any, saved: list[Group]) -> None:
    """Give live and saved groups the same bounds: this job's if it overrides, else the saved."""
    live = wrapper.optimizer.param_groups
    ignored = []
    for index, stored in saved_counterparts(live, saved).items():
        for name in _BOUNDS:
            if name not in stored or live[index].get(name, stored[name]) == stored[name]:
                continue
            if getattr(wrapper, "keeps_configured_rates", False):
                stored[name] = live[index][name]
            else:
                ignored.append(f"{name} {stored[name]}, not the configured {live[index][name]}")
                live[index][name] = stored[name]
    if ignored:
        warn(
            f"resuming with the checkpoint's {ignored[0]}. To change the learning rate, set "
            "override_opt_param_scheduler, and build the scheduler before the load",
            kinds.SETTINGS,
        )


def _in_order_of(live: list[Group], saved: list[Group]) -> list[Group]:
    """Groups that have only changed places are found by their settings, as newer Megatrons do."""
    wanted, found = ([[each.get(k) for k in _MARKS] for each in groups] for groups in (live, saved))
    if all(wanted.count(marks) == found.count(marks) == 1 for marks in wanted):
        return [saved[found.index(marks)] for marks in wanted]
    return saved
