"""What a checkpoint's small objects say about the run."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from ...runtime.errors import CheckpointFixError, Damaged
from ...runtime.paths import RUN_CONFIG
from ..workers import Team, isolated
from . import keys
from .catalogue import Item
from .checkpoint import Checkpoint, with_numbers
from .leaves import Leaves, Symbol, View
from .locate import iteration_in

_OPTIMIZER_PARTS = re.compile(r"\.(optimizer|grad_scaler)/|^optimizer\.settings$")


@dataclass(frozen=True)
class Facts:
    iteration: int | None
    settings: dict[str, Any]  # Megatron-LM's arguments, or the like from run_config.yaml.
    groups: list[dict[str, Any]]  # The parameter groups that hold a parameter.
    common: Leaves  # The optimizers' part of the common state.
    objects: dict[str, Leaves]  # By their keys: the groups and the loss scale of each shard.
    steps: list[float]  # The distinct counters.
    consumed_samples: float | None  # By the count of Megatron-LM's or Megatron-Bridge's loop.
    scheduler_steps: float | None  # Most loops add the global batch size at each update.
    format: str | None  # That of the distributed optimizer.
    scales_loss: bool
    is_from_bridge: bool
    run_config_damage: str  # Empty if it is whole or absent.


def read_facts(
    checkpoint: Checkpoint, name: str, team: Team, lost: Collection[Item] | None = None
) -> Facts:
    """With `lost`, it goes without those items, and reads the others even from damaged files."""

    def read(item: Item) -> Leaves:
        if lost and item in lost:
            return {}
        archive = checkpoint.open(item).archive if lost is None else checkpoint.salvage(item)
        if "byteorder" in archive.records and archive.read("byteorder") != b"little":
            raise CheckpointFixError(f"{archive.name} is big-endian, which cannot be read")
        leaves = checkpoint.contents(item, archive).leaves
        # A fork's filler for one element of padding is not a step, as the scalars beside it are.
        fillers = {
            path: leaf
            for path, leaf in leaves.items()
            if "param_state" in path and isinstance(leaf, View) and leaf.shape
        }
        return with_numbers(archive, leaves) | fillers

    parts = [
        item
        for key, item in checkpoint.objects.items()
        if keys.is_optimizer(key) and _OPTIMIZER_PARTS.search(key)
    ]
    items = [checkpoint.common, *parts, *filter(None, [checkpoint.train_state])]
    common, *others = team.map("Reading settings", read, items)
    train_state = others.pop() if checkpoint.train_state else {}
    optimizer = [{p: v for p, v in common.items() if p and "optimizer" in p[0]}, *others]
    groups = [group for leaves in optimizer for group in _groups(leaves)]
    steps = [group.get("step") for group in groups]
    steps += [v for leaves in optimizer for p, v in leaves.items() if p[-1:] == ("common_step",)]
    if checkpoint.format != "torch_dist":  # Each parameter has its own.
        steps += [v for leaves in others for p, v in leaves.items() if p[2:] == ("step",)]
    iterations = common.get(("iteration",)), train_state.get(("step",)), iteration_in(name)
    formats = (v for p, v in optimizer[0].items() if p[-1] == "param_state_sharding_type")
    configured, damage = team.on_every_rank(lambda: read_run_config(checkpoint.folder))
    return Facts(
        iteration=next((n for n in iterations if is_number(n) and isinstance(n, int)), None),
        settings=configured | _arguments(common),
        groups=groups,
        common=optimizer[0],
        objects={item.key: leaves for item, leaves in zip(parts, others, strict=True)},
        steps=sorted(set(filter(is_number, steps))),
        consumed_samples=_first_number(
            common.get(("args", "consumed_train_samples")),
            train_state.get(("consumed_train_samples",)),
        ),
        scheduler_steps=_first_number(*(v for p, v in common.items() if p[1:] == ("num_steps",))),
        format=next((each for each in formats if isinstance(each, str)), None),
        scales_loss=any("grad_scaler" in path for path in optimizer[0])
        or any("grad_scaler" in item.key for item in parts),
        is_from_bridge=is_from_bridge(common),
        run_config_damage=damage,
    )


def is_from_bridge(common: Leaves) -> bool:
    return ("checkpoint_version",) in common and ("args",) not in common


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63


def _first_number(*values: object) -> float | None:
    return next(filter(is_number, values), None)


def _groups(leaves: Leaves) -> list[dict[str, Any]]:
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    for path, leaf in leaves.items():
        if "param_groups" in path[:-2]:
            end = path.index("param_groups") + 2
            groups.setdefault(path[:end], {})[".".join(path[end:])] = leaf
    # A fused optimizer never advances the step of an empty group.
    return [group for group in groups.values() if not _is_empty(group)]


def _is_empty(group: dict[str, Any]) -> bool:
    return "params" in group and not (isinstance(group["params"], list) or "params.0" in group)


def _arguments(common: Leaves) -> dict[str, Any]:
    found = {path[1]: leaf for path, leaf in common.items() if path[:-1] == ("args",)}
    return {name: v.text if isinstance(v, Symbol) else v for name, v in found.items()}


def read_run_config(folder: Path) -> tuple[dict[str, Any], str]:
    """Its settings, or its damage. The rest of the checkpoint can be read either way."""
    path = folder / RUN_CONFIG
    if not os.path.lexists(path):
        return {}, ""
    from .run_config import read_settings  # Here, since PyYAML is slow to import.

    try:
        return isolated(read_settings, path), ""
    except Damaged as error:
        return {}, str(error)
