"""Rank 0 alone writes the common state. This finds where its optimizer does not fit the others."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...runtime.wording import counted, some_of
from . import keys
from .checkpoint import Checkpoint
from .facts import Facts, is_number
from .leaves import KeyPath, Kind, Leaves

_FORMAT, _MASTERS = "param_state_sharding_type", "fp32_from_fp16_params"
_BY_POSITION = ("dp_reshardable", "fully_sharded_bucket_space")
_EXPERTS = re.compile(r"(^|\.)experts\.")


class Flaw(NamedTuple):
    kind: str  # That of its finding.
    problem: str
    changes: dict[KeyPath, Any]  # The values that mend the common state. Empty if none would.
    mended: str = ""


@dataclass
class _Optimizer:
    path: KeyPath
    leaves: Leaves = field(default_factory=dict)  # By their paths within it.
    groups: dict[KeyPath, dict[str, Any]] = field(default_factory=dict)

    @property
    def chain(self) -> KeyPath:
        path = self.path
        while path and path[-1].isdigit():
            path = path[:-1]
        return path

    @property
    def is_for_experts(self) -> bool:
        return bool(self.groups) and all(map(_is_for_experts, self.groups.values()))


class RankZero:
    def __init__(self, checkpoint: Checkpoint, facts: Facts) -> None:
        self._facts = facts
        self._keys = list(filter(keys.is_optimizer, [*checkpoint.tensors, *checkpoint.objects]))
        self._optimizers = _optimizers(facts.common) if checkpoint.format == "torch_dist" else []
        self._trains_experts = any(_EXPERTS.search(keys.role_of(k).weight) for k in self._keys)
        self._leaked_steps: set[float] = set()
        self._stale_steps: set[float] = set()
        self.flaws = [*self._leaks(), *self._missing_steps(), *self._unequal_stages()]
        # Those that parameters have really reached.
        self.steps = sorted(set(facts.steps) - self._stale_steps | self._leaked_steps)

    @property
    def has_adam(self) -> bool:
        return any(group.keys() & {"bias_correction", "amsgrad"} for group in self._groups())

    @property
    def needs_expert_parallelism(self) -> bool | None:
        """For a load on stock, where it adds an optimizer to the chain. None if either will do."""
        if not (self._trains_experts and self._groups()):
            return None
        return any(map(_is_for_experts, self._groups()))

    @property
    def note_on_experts(self) -> str:
        if (is_needed := self.needs_expert_parallelism) is None or self.blocks_stock:
            return ""
        way = f"convert --expert-parallel {'no' if is_needed else 'yes'}"
        copy = f"`{way}` writes a copy for the other case. " if self._facts.format else ""
        return (
            f"Stock Megatron loads its optimizer only {'with' if is_needed else 'without'} expert "
            "parallelism, which gives the experts an optimizer of their own. "
            f"{copy}With the fixes, it loads either way."
        )

    @property
    def blocks_stock(self) -> bool:
        return any(flaw.kind == "stages-differ" for flaw in self.flaws)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.groups.values()]

    def _leaks(self) -> Iterator[Flaw]:
        changes: dict[KeyPath, Any] = {}
        names = set()
        for each in self._optimizers:
            leaked = {
                path: leaf
                for path, leaf in each.leaves.items()
                if path[0] == "param_state" and not isinstance(leaf, Kind)
            }
            found = {path[-1] for path in leaked}
            # Any other value is a fork's own, and may be the only copy.
            if (
                found
                and found <= {"step", "padding"}
                and each.leaves.get((_FORMAT,)) in _BY_POSITION
            ):
                changes[(*each.path, "param_state")] = {}
                names |= found
                self._leaked_steps.update(filter(is_number, leaked.values()))
        if not changes:
            return
        what = " and ".join(f"`{name}`" for name in sorted(names, reverse=True))
        problem = f"The common state holds rank 0's own {what} for each of its parameters"
        if self._leaked_steps and sorted(self._leaked_steps) != self._facts.steps:
            problem += ". They cannot be dropped, since the parameter groups have other steps"
            changes = {}
        mended = f"Dropped rank 0's own {what} from the common state."
        if "padding" in names:
            mended += " The copy is for a release: the fork that saved it may need `padding`."
        yield Flaw("rank-state-leaked", problem, changes, mended)

    def _missing_steps(self) -> Iterator[Flaw]:
        chains: dict[KeyPath, list[_Optimizer]] = defaultdict(list)
        # Only an optimizer for experts shows a chain. An actor and a critic may be numbered too.
        with_experts = {each.path[:-1] for each in self._optimizers if each.is_for_experts}
        for each in self._optimizers:
            is_chained = each.chain != each.path and each.path[:-1] in with_experts
            chains[each.path[:-1] if is_chained else each.path].append(each)
        for path, chain in chains.items():
            counts = {at: count for each in chain for at, count in self._counts(each)}
            highest = max((count.step or 0 for count in counts.values()), default=0)
            behind = {
                at: count.step
                for at, count in counts.items()
                if count.step is None or (count.may_be_stale and count.step < highest)
            }
            if not (highest and behind):
                continue
            stale = {step for step in behind.values() if step is not None}
            others = {count.step for at, count in counts.items() if at not in behind}
            self._stale_steps |= stale - others
            problem = (
                f"Adam's step is {highest:,.0f}, but it is "
                f"{some_of(f'{step:,.0f}' for step in stale) or 'missing'} in "
                f"{some_of('.'.join(at[:-1]) for at in behind)}"
            )
            changes = dict.fromkeys(behind, int(highest))
            if len(others) > 1:
                problem += ". It cannot be filled in, since the other groups disagree"
                changes = {}
            mended = f"Set the step to {highest:,.0f} in {counted(len(behind), 'place')} of "
            yield Flaw("step-missing", problem, changes, f"{mended}{'.'.join(path)}.")

    def _counts(self, optimizer: _Optimizer) -> Iterator[tuple[KeyPath, "_Count"]]:
        """Each place where Adam keeps a step, whether it has one or not."""
        is_distributed = (_FORMAT,) in optimizer.leaves
        for path, group in optimizer.groups.items():
            is_offloaded = "offload_fraction" in group
            if "bias_correction" in group and (is_distributed or not is_offloaded):
                # An empty group keeps the step that it last loaded. With offload, a group that is
                # not empty can fall behind too.
                may_be_stale = _is_for_experts(group) and not is_offloaded
                yield (*optimizer.path, *path, "step"), _Count.of(group.get("step"), may_be_stale)
            elif "amsgrad" in group and not is_distributed and path[-1] == "0":
                place = *path[:-2], "state", "common_step"  # torch counts for each parameter.
                step = optimizer.leaves.get(place)
                if step is not None or (optimizer.is_for_experts and self._trains_experts):
                    yield (*optimizer.path, *place), _Count.of(step, False)

    def _unequal_stages(self) -> Iterator[Flaw]:
        bare = [key for key in self._keys if not key.startswith("chained_")]
        # Several chains, as for the parts of a multimodal model, may well differ in length.
        if len({each.chain for each in self._optimizers}) == 1 and 0 < len(bare) < len(self._keys):
            problem = "Only some of the pipeline stages name their optimizer's keys `chained_N.`"
            yield Flaw("stages-differ", problem, {})
        for each in self._optimizers:
            empty = [path for path in each.leaves if path[:-1] == (_MASTERS,)]
            if empty and len(empty) == len(each.groups) and self._has_masters(each):
                whose = "the experts" if each.is_for_experts else "the later stages"
                problem = f"The common state lists no master weights for {whose}, which have some"
                yield Flaw("stages-differ", problem, {})

    def _has_masters(self, optimizer: _Optimizer) -> bool:
        """Without expert parallelism, the one optimizer has the experts' too."""
        shares = any(each.is_for_experts for each in self._optimizers)
        return any(
            not shares or bool(_EXPERTS.search(role.weight)) == optimizer.is_for_experts
            for role in map(keys.role_of, self._keys)
            if role.state in keys.MASTERS
        )


class _Count(NamedTuple):
    step: float | None
    may_be_stale: bool

    @classmethod
    def of(cls, value: object, may_be_stale: bool) -> "_Count":
        return cls(value if is_number(value) else None, may_be_stale)


def _optimizers(common: Leaves) -> list[_Optimizer]:
    roots = {path[:-1] for path in common if path[-1] == _FORMAT}
    for path in common:
        if path[-1] == "param_groups":  # The optimizer for fp32 weights has no wrapper around it.
            roots.add(path[: -2 if path[1:-1][-1:] == ("optimizer",) else -1])
    found = {root: _Optimizer(root) for root in sorted(roots)}
    for path, leaf in common.items():
        length = next((n for n in reversed(range(len(path))) if path[:n] in found), None)
        if length is not None:
            optimizer, inner = found[path[:length]], path[length:]
            optimizer.leaves[inner] = leaf
            if inner[-3:-2] == ("param_groups",):
                optimizer.groups.setdefault(inner[:-1], {})[inner[-1]] = leaf
    return list(found.values())


def _is_for_experts(group: dict[str, Any]) -> bool:
    return group.get("is_expert_parallel", group.get("pre_is_expert_parallel")) is True
