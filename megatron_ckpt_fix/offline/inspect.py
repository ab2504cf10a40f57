"""`inspect`: what a checkpoint holds."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..runtime.disk import ancestry
from ..runtime.errors import CheckpointFixError, Damaged
from ..runtime.paths import COMMON, SHARD
from ..runtime.wording import some_of
from .reader import keys
from .reader.catalogue import Item
from .reader.checkpoint import Checkpoint, with_numbers
from .reader.facts import Facts, is_number, read_facts
from .reader.files import damaged_files, open_checkpoint
from .reader.locate import locate
from .reader.rank_zero import RankZero
from .reader.reach import reach_of
from .reader.step_folders import Found
from .workers import Team

_AXES = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "virtual_pipeline": "virtual_pipeline_model_parallel_size",
    "context": "context_parallel_size",
    "expert": "expert_model_parallel_size",
    "expert_tensor": "expert_tensor_parallel_size",
    "data": "data_parallel_size",
}
_BY_EXPERTS: dict[bool | None, str] = {
    True: "with-expert-parallelism",
    False: "without-expert-parallelism",
}


def summarise(given: str, team: Team) -> dict[str, Any]:
    location = locate(given)
    checkpoint = open_checkpoint(location.folder, team)
    damage = damaged_files(checkpoint, team)
    classes, lost = _read_objects(checkpoint, team)
    if checkpoint.common in lost and checkpoint.common.file == COMMON:
        raise Damaged(lost[checkpoint.common])
    facts = read_facts(checkpoint, location.name, team, lost)
    damage = {item.file: reason for item, reason in lost.items()} | damage
    record = ancestry.read(location.folder)
    parent = record.parent if record and record.parent else None
    writers = {found[1] for item in checkpoint.items if (found := SHARD.match(item.file))}
    layout = {axis: facts.settings.get(name) for axis, name in _AXES.items()}
    optimizer = _optimizer(checkpoint, facts)
    on_stock, with_fixes, advice = reach_of(checkpoint, facts.format if optimizer else None)
    rank_zero = RankZero(checkpoint, facts)
    flaws = [f"{flaw.problem}. `check` says what to do." for flaw in rank_zero.flaws]
    on_stock = "none" if flaws else _BY_EXPERTS.get(rank_zero.needs_expert_parallelism, on_stock)
    advice += filter(None, [rank_zero.note_on_experts])
    if optimizer and checkpoint.common in lost:  # It would have told the optimizer's format.
        on_stock = with_fixes = "unknown"
    unread = [f"What {some_of(item.key for item in lost)} held is not shown."] if lost else []
    return {
        "path": str(location.folder),
        "iteration": facts.iteration,
        "consumed_samples": facts.consumed_samples,
        "parent": parent and os.path.normpath(location.folder / parent),
        "format": checkpoint.format,
        "sidecar": bool(checkpoint.stored.sidecar),
        "optimizer": optimizer,
        "layout": {axis: size for axis, size in layout.items() if is_number(size)},
        "writing_ranks": len(writers) or 1,
        "resumes_on": on_stock,
        "resumes_with_fixes_on": with_fixes,
        "bytes": _sizes(checkpoint),
        "classes": sorted(checkpoint.index_names | classes),
        "damage": [damage[name] for name in sorted(damage)],
        "notes": [
            *location.notes,
            *filter(None, [facts.run_config_damage]),
            *unread,
            *flaws,
            *advice,
        ],
    }


def list_tensors(given: str, pattern: str) -> dict[str, Any]:
    folder, team = locate(given).folder, Team()
    checkpoint = open_checkpoint(folder, team)
    damage = damaged_files(checkpoint, team)
    tensors = [
        {
            "key": key,
            "dtype": tensor.dtype,
            "shape": list(tensor.shape),
            "chunks": len(tensor.chunks),
            "bytes": sum(chunk.length for chunk in tensor.chunks),
        }
        for key, tensor in sorted(checkpoint.tensors.items())
        if keys.matches(key, pattern)
    ]
    return {"path": str(folder), "tensors": tensors, "damage": [damage[n] for n in sorted(damage)]}


def describe_each(found: Found, describe: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """One that cannot be read does not hide the others."""
    reports, errors = [], list(found.missing.values())
    for path in found.checkpoints:
        try:
            reports.append(describe(path))
        except (CheckpointFixError, OSError) as error:
            errors.append(str(error))
    return {"path": found.path, "checkpoints": reports, "errors": errors, "notes": found.notes}


def _read_objects(checkpoint: Checkpoint, team: Team) -> tuple[set[str], dict[Item, str]]:
    """The names in their pickles, and why each of the others cannot be read."""

    def read(item: Item) -> frozenset[str] | str:
        try:
            archive = checkpoint.salvage(item)
            leaves, names = checkpoint.contents(item, archive)
            if not keys.is_gathered_state(item.key):
                with_numbers(archive, leaves)  # These have checksums of their own.
            archive.verify(archive.records.keys() & {"byteorder"})
        except Damaged as error:
            return str(error)
        return names

    items = sorted(checkpoint.pickled_items)
    found = dict(zip(items, team.map("Reading objects", read, items), strict=True))
    names = {name for each in found.values() if not isinstance(each, str) for name in each}
    return names, {item: each for item, each in found.items() if isinstance(each, str)}


def _optimizer(checkpoint: Checkpoint, facts: Facts) -> dict[str, Any] | None:
    if not (facts.groups or any(map(keys.is_optimizer, checkpoint.tensors))):
        return None
    rates = (group.get("lr") for group in facts.groups)
    return {
        "kinds": sorted(set(map(_kind, facts.groups))),
        "format": facts.format,
        "steps": [int(step) if step == int(step) else step for step in facts.steps],
        "learning_rates": sorted(set(filter(is_number, rates))),
    }


def _kind(group: dict[str, Any]) -> str:
    """A checkpoint does not name its optimizer, but each one has settings of its own."""
    if "betas" not in group:
        is_muon = "dampening" not in group and {"momentum", "momentum_beta"} & group.keys()
        kind = "Muon" if is_muon else "SGD" if "momentum" in group else "unknown"
    elif "amsgrad" in group:
        kind = "torch's AdamW" if group.get("decoupled_weight_decay", True) else "torch's Adam"
    elif "eps" in group:
        kind = "Adam" if "offload_fraction" in group else "FusedAdam"
    else:
        kind = "unknown"
    return f"{kind} with CPU offload" if "offload_fraction" in group else kind


def _sizes(checkpoint: Checkpoint) -> dict[str, int]:
    components = {key: keys.component_of(key) for key in checkpoint.tensors}
    for key in checkpoint.objects:
        is_known = keys.is_optimizer(key) or "_extra_state" in key
        other = "random state" if key.startswith("rng_state") else "other"
        components[key] = keys.component_of(key) if is_known else other
    sizes: Counter[str] = Counter()
    whole = {item.file: item for item in checkpoint.pickled_items if not SHARD.match(item.file)}
    for item in checkpoint.items:
        sizes[components.get(item.key, "other")] += item.length
        if (holder := whole.get(item.file, item)) != item:  # As optimizer.pt holds the moments.
            sizes[components[holder.key]] -= item.length
    return dict(sizes.most_common())
