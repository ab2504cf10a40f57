"""Completes saved parameter groups that another release, framework or Adam has written.

A load replaces the job's groups with the saved ones, so a key that those lack is lost.
"""

from typing import Any

import torch

from ..group_kinds import Group, setting_of
from ..log import log_note
from .absences import NEW_OPTIMIZER, refusal
from .param_groups import was_saved

# Up to 0.18.2 these identify a group, and every group must have them.
_NEUTRAL = {"wd_mult": 1.0, "lr_mult": 1.0, "is_expert_parallel": False, "is_decoupled_lr": False}
_BOUNDS = "max_lr", "min_lr"
_OVERRIDES = "start_wd", "end_wd", "optimizer"  # To lack one of these is a setting in itself.
_NO_SETTINGS = "params", "param_names", "step", "cpu_optimizer_cls", "gpu_optimizer_cls"
_WORTH_A_NOTE = {"betas", "eps", "momentum", *_BOUNDS}


def complete_groups(inner: Any, state: dict[str, Any]) -> None:
    """Gives each saved group the keys of the job's that it lacks. `inner` is torch's optimizer."""
    from megatron.core.optimizer import optimizer as megatrons

    if inner is None:  # A stub.
        return
    identifiers = set(getattr(megatrons, "param_group_identifier_keys", ()))
    # Unless they identify a group, it can do without bounds: the scheduler's then apply.
    optional = set(_BOUNDS) - identifiers
    live, saved = inner.param_groups, list(filter(was_saved, state["param_groups"]))
    taken: set[str] = set()
    for ours, theirs in _pairs(live, saved):
        _require_same_rule(ours, theirs)
        if theirs.get("is_decoupled_lr") and ours.get("is_decoupled_lr") is False:
            theirs["is_decoupled_lr"] = False
        lacking = {key: ours[key] for key in _lacking(ours, theirs) if key not in optional}
        theirs.update(lacking)
        taken.update(lacking)
        ours.update({key: theirs[key] for key in _NEUTRAL.keys() & _lacking(theirs, ours)})
    if identifiers == set(_NEUTRAL):
        for group in (*live, *saved):
            group.update({key: _NEUTRAL[key] for key in _lacking(_NEUTRAL, group)})
    if names := sorted(taken & _WORTH_A_NOTE):
        log_note(f"the checkpoint's parameter groups lack {', '.join(names)}, so this job's apply")


def move_step(inner: Any, state: dict[str, Any]) -> None:
    """torch's Adam counts its updates for each parameter, and the fused ones for each group."""
    if inner is None:
        return
    groups, entries = state["param_groups"], state["state"]
    of_params = [each for each in entries.values() if isinstance(each, dict) and each]
    in_groups = {int(group["step"]) for group in groups if group.get("step") is not None}
    found = entries.get("common_step"), *(each.get("step") for each in of_params)
    steps = [step for step in found if step is not None]
    if isinstance(inner, torch.optim.Adam | torch.optim.AdamW):
        if not steps and len(in_groups) == 1:
            for each in of_params:
                each["step"] = torch.tensor(float(min(in_groups)))
            for group in groups:
                group.pop("step", None)
    elif _is_fused_after_torch(inner, groups) and not in_groups and len(set(map(int, steps))) == 1:
        entries.pop("common_step", None)
        for each in of_params:
            each.pop("step", None)
        for group in groups:
            group["step"] = int(steps[0])


def _is_fused_after_torch(inner: Any, saved: list[Group]) -> bool:
    """DeepSpeed's Adams look like the fused ones, but count for each parameter."""
    counts_itself = any("step" in each for each in inner.state.values())
    is_of_torch = all("foreach" in group for group in saved)
    return hasattr(inner, "adam_w_mode") and is_of_torch and not counts_itself


def _pairs(live: list[Group], saved: list[Group]) -> list[tuple[Group, Group]]:
    """Only the likeness of their other keys can pair groups that lack an identifying one."""
    if len(live) == len(saved) and all(map(_is_twin, live, saved)):
        return []
    marks_decoupled = any(setting_of(group, "is_decoupled_lr") for group in live)
    ranked = sorted(
        (_unlikeness(ours, theirs), mine != other, mine, other)
        for mine, ours in enumerate(live)
        for other, theirs in enumerate(saved)
        if _may_be(ours, theirs, marks_decoupled)
    )
    pairs: dict[int, int] = {}
    for *_, mine, other in ranked:
        if mine not in pairs and other not in pairs.values():
            pairs[mine] = other
    return [(live[mine], saved[other]) for mine, other in pairs.items()]


def _is_twin(ours: Group, theirs: Group) -> bool:
    return not _lacking(ours, theirs) and all(
        setting_of(ours, k) == setting_of(theirs, k) for k in _NEUTRAL
    )


def _may_be(ours: Group, theirs: Group, marks_decoupled: bool) -> bool:
    if ours.get("is_dsa_indexer", False) != theirs.get("is_dsa_indexer", False):
        return False  # Megatron splits a group that was saved before it had that key.
    differing = {key for key in _NEUTRAL if _differ(ours, theirs, key)}
    if not marks_decoupled and theirs.get("is_decoupled_lr"):
        # From 0.16.1 only its own rate marks the group of a decoupled learning rate.
        return differing <= {"is_decoupled_lr"} and not _differ(ours, theirs, "max_lr")
    return not differing


def _unlikeness(ours: Group, theirs: Group) -> tuple[int, bool]:
    count = sum(_differ(ours, theirs, key) for key in (*_NEUTRAL, *_BOUNDS, "default_config"))
    return count, bool(ours.get("wd_mult", 1)) != bool(theirs.get("weight_decay"))


def _differ(ours: Group, theirs: Group, key: str) -> bool:
    one, other = setting_of(ours, key), setting_of(theirs, key)
    return one is not None and other is not None and bool(one != other)


def _lacking(whole: Group, group: Group) -> list[str]:
    """In either spelling."""
    has = {str(key).removeprefix("pre_") for key in group} | {*_NO_SETTINGS, *_OVERRIDES}
    return [key for key in whole if str(key).removeprefix("pre_") not in has]


def _require_same_rule(ours: Group, theirs: Group) -> None:
    """Completed, such a group would train on without any of its state."""
    for wanted, found in (("betas", "momentum"), ("momentum", "betas")):
        if wanted in ours.keys() - theirs.keys() and found in theirs.keys() - ours.keys():
            raise refusal(
                f"the checkpoint's parameter groups have {found!r} and lack {wanted!r}, so another "
                "kind of optimizer saved them. Resume with that one, such as Adam or SGD",
                NEW_OPTIMIZER,
            )
