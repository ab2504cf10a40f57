"""What tells one of Megatron's parameter groups from another."""

from typing import Any

from .optimizer_view import plain

Group = dict[str, Any]

EXPERT = "is_expert_parallel"
KIND = ("wd_mult", "lr_mult", EXPERT, "is_decoupled_lr", "is_dsa_indexer")


def setting_of(group: Group, key: str, default: Any = None) -> Any:
    return group.get(key, group.get(f"pre_{key}", default))  # NeMo renames some.


def closest_group(live: Group, saved: list[Group]) -> Group | None:
    """For a group that may have been in another optimizer of the chain. None if that is in doubt.

    Without expert parallelism, the experts are in the groups of the dense parameters.
    """

    def likeness(other: Group) -> tuple[int, bool]:
        equal = _settings(live).items() & _settings(other).items()
        return len(equal), kind_of(other) == kind_of(live)

    candidates = [each for each in saved if _family(each) == _family(live)]
    best = max(candidates, key=likeness, default=None)
    rivals = (each for each in candidates if best and likeness(each) == likeness(best))
    return best if best and all(_settings(each) == _settings(best) for each in rivals) else None


def kind_of(group: Group, keys: tuple[str, ...] = KIND) -> tuple[Any, ...]:
    return tuple(setting_of(group, key, False) for key in keys)  # Older checkpoints lack some.


def _family(group: Group) -> tuple[Any, ...]:
    """Adam's groups and Muon's can be of one kind."""
    return *kind_of(group, tuple(key for key in KIND if key != EXPERT)), "betas" in group


def _settings(group: Group) -> dict[str, str]:
    """Those that tell one group from another, and do not move as the job trains."""
    moving = "step", "lr", "weight_decay", EXPERT, f"pre_{EXPERT}"
    return {name: repr(value) for name, value in plain(group).items() if name not in moving}
