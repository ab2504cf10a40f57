"""Options that a load replaces with the checkpoint's values, without a word from Megatron."""

from collections.abc import Iterator
from typing import Any

from ...optimizer_view import parts_of, plain
from ..loop_progress import refer_to
from . import harmless

_OPTIMIZERS = ("adam", "sgd", "lion", "muon", "adaptive_muon", "soap")
# The fix `lr-change-on-resume` warns of the rates, and the others follow from the run's length.
_NOT_CHOSEN = ("max_lr", "min_lr", "num_steps", "wd_incr_steps")


class Configured:
    """The values of an optimizer's groups and of its scheduler before a load."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self._optimizer, self._groups = refer_to(optimizer), _groups(optimizer)
        self._scheduler, self._schedule = refer_to(scheduler), _schedule(scheduler)

    def overruled(self) -> list[list[Any]]:
        """For each: who holds it, its name, the configured value, and the one in use."""
        now = zip(self._groups, _groups(self._optimizer()), strict=False)
        pairs = [("optimizer", *pair) for pair in now]
        pairs.append(("scheduler", self._schedule, _schedule(self._scheduler())))
        found = [
            [holder, name, wanted, after[name]]
            for holder, before, after in pairs
            for name, wanted in before.items()
            if after.get(name, wanted) != wanted
        ]
        return [each for index, each in enumerate(found) if each not in found[:index]]

    def options(self) -> list[str]:
        """The names of the options whose values the groups hold."""
        held = {name for group in self._groups for name in group}
        return sorted(f"{kind}_{name}" for kind in _OPTIMIZERS for name in held)


def remarks(overruled: list[list[Any]], is_of_bridge: bool) -> Iterator[str]:
    fresh = "checkpoint.load_optim=False" if is_of_bridge else "--no-load-optim"
    kept, new = "use_checkpoint_opt_param_scheduler", "override_opt_param_scheduler"
    if not is_of_bridge:
        kept, new = (f"--{name.replace('_', '-')}" for name in (kept, new))
    ways = {
        "optimizer": f"set it in optimizer.param_groups after the load, or start the optimizer "
        f"afresh with {fresh}",
        "scheduler": f"set {new} in place of {kept}",
    }
    for holder, way in ways.items():
        values = [
            f"{name} {used}, not the configured {wanted}"
            for whose, name, wanted, used in overruled
            if whose == holder
        ]
        if values:
            yield (
                f"the {holder} resumes with the checkpoint's {', and '.join(values)}. "
                f"To get a new value, {way}"
            )


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    inner = (getattr(part, "optimizer", None) for part in parts_of(optimizer))
    groups = []
    for group in (group for each in inner if each is not None for group in each.param_groups):
        values = plain({k: v for k, v in group.items() if not harmless.OF_GROUP.match(k)})
        betas = {f"beta{n}": beta for n, beta in enumerate(values.pop("betas", ()), start=1)}
        groups.append(betas | values)
    return groups


def _schedule(scheduler: Any) -> dict[str, Any]:
    values = plain(scheduler.state_dict()) if scheduler else {}
    if values.get("lr_decay_steps") == values.get("wd_incr_steps"):  # Both are the run's length.
        values.pop("lr_decay_steps", None)
    return {name: value for name, value in values.items() if name not in _NOT_CHOSEN}
