"""Optimizer state by parameter name. Several optimizers' is merged, as torch's helpers do it."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..runtime.errors import CheckpointFixError
from ..runtime.wording import some_of
from ._job import Job
from ._names import renaming

State = dict[str, Any]

# They choose a kernel, and so belong to the machine.
FLAGS = ("fused", "foreach", "capturable")
_KINDS = {"betas", "momentum", "ns_steps", "alpha", "rho", "lr_decay", "etas", "lambd", "d"}
_OWN = "others"  # Each optimizer's state that belongs to no parameter.


def export(job: Job) -> State:
    merged: State = {"state": {}, "param_groups": []}
    others = []
    for optimizer, groups in zip(job.optimizers, _live_groups(job), strict=True):
        packed = dict(optimizer.state_dict())
        state = dict(packed.pop("state"))
        names: dict[int, str] = {}
        for group, members in zip(packed.pop("param_groups"), groups, strict=True):
            names.update(zip(group["params"], members, strict=True))
            settings = {key: value for key, value in group.items() if key != "param_names"}
            merged["param_groups"].append(settings | {"params": list(members)})
        merged["state"] |= {name: dict(state.pop(n)) for n, name in names.items() if n in state}
        others.append(packed | ({"state": state} if state else {}))
    parameters = live_parameters(job)
    for name, kind, tensor in large_tensors(merged):
        _require_reshardable(f"{kind} of {name}", tensor, parameters[name])
    return merged | ({_OWN: others} if any(others) else {})


def large_tensors(state: State) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each with its parameter's name and its own. Steps and the like are not among them."""
    for name, entries in state["state"].items():
        for kind, value in entries.items():
            if isinstance(value, DTensor) or (isinstance(value, torch.Tensor) and value.ndim):
                yield name, kind, value


def live_parameters(job: Job) -> dict[str, torch.Tensor]:
    return {n: p for groups in _live_groups(job) for group in groups for n, p in group.items()}


def by_name(saved: Any, job: Job) -> State:
    """Takes state that is keyed by index, as under DDP, or by names that may have wrappers."""
    if not (isinstance(saved, dict) and saved.keys() >= {"state", "param_groups"}):
        raise CheckpointFixError("the checkpoint holds another kind of optimizer's state")
    groups = saved["param_groups"]
    keys = [key for group in groups for key in group["params"]]
    live = [group for each in _live_groups(job) for group in each]
    if all(isinstance(key, str) for key in keys):
        names = renaming(keys, job.tensors)
    elif all("param_names" in group for group in groups):
        given = [name for group in groups for name in group["param_names"]]
        names = dict(zip(keys, renaming(given, job.tensors).values(), strict=True))
    elif (sizes := [len(group["params"]) for group in groups]) == [*map(len, live)]:
        names = dict(zip(keys, (name for group in live for name in group), strict=True))
    else:
        raise CheckpointFixError(
            f"the checkpoint's optimizer state is keyed by index, and its groups hold {sizes} "
            f"parameters, where the job's hold {[*map(len, live)]}"
        )
    if strays := saved["state"].keys() - names.keys():
        raise CheckpointFixError(
            f"the checkpoint has optimizer state for no parameter of any group: {some_of(strays)}"
        )
    first = {name: tie[0] for tie in job.ties() for name in tie}
    names = {key: first.get(name, name) for key, name in names.items()}
    return saved | {
        "state": {names[key]: dict(entries) for key, entries in saved["state"].items()},
        "param_groups": [
            group | {"params": [names[k] for k in group["params"]]} for group in groups
        ],
    }


def packed_for(job: Job, saved: State, kept: Collection[str]) -> list[State]:
    """What each optimizer's `load_state_dict` takes. Kept parameters keep their state."""
    live = _live_groups(job)
    _require_same_parameters(saved, set(live_parameters(job)), kept)
    unused, results = list(saved["param_groups"]), []
    others = saved.get(_OWN, [{}] * len(live))
    if len(others) != len(live):
        raise CheckpointFixError(f"the checkpoint has {len(others)} optimizers, not {len(live)}")
    for optimizer, groups, own in zip(job.optimizers, live, copy.deepcopy(others), strict=True):
        packed, count = own | {"state": own.get("state", {}), "param_groups": []}, 0
        for group, members in zip(optimizer.param_groups, groups, strict=True):
            settings = _settings(group, _take_match(unused, members, kept))
            indices = range(count, count + len(members))
            count = indices.stop
            packed["param_groups"].append(settings | {"params": list(indices)})
            for index, (name, param) in zip(indices, members.items(), strict=True):
                state = optimizer.state.get(param) if name in kept else saved["state"].get(name)
                if state:
                    packed["state"][index] = state
        results.append(packed)
    return results


def restore(optimizer: Any, packed: State) -> None:
    optimizer.load_state_dict(packed)
    if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        return
    # torch rounds all state to its parameter's dtype, and garbles text.
    params = (param for group in optimizer.param_groups for param in group["params"])
    for index, param in enumerate(params):
        for kind, value in packed["state"].get(index, {}).items():
            now = optimizer.state[param].get(kind)
            if isinstance(value, str):
                optimizer.state[param][kind] = value
            elif isinstance(value, torch.Tensor) and kind != "step" and now.dtype != value.dtype:
                optimizer.state[param][kind] = value.to(now.device)


def with_live_flags(live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    settings = {key: copy.deepcopy(value) for key, value in saved.items() if key not in FLAGS}
    return settings | {flag: live[flag] for flag in FLAGS if flag in live}


def _live_groups(job: Job) -> list[list[dict[str, torch.Tensor]]]:
    held = [id(p) for each in job.optimizers for g in each.param_groups for p in g["params"]]
    if strangers := sum(each not in job.names for each in held):
        raise CheckpointFixError(
            f"the optimizer holds {strangers:,} parameters that the model does not. Build it after "
            "sharding the model, and put all that is trained into one module"
        )
    if len(set(held)) < len(held):
        raise CheckpointFixError("a parameter is in several optimizers, or twice in one")
    return [
        [{job.names[id(p)]: p for p in group["params"]} for group in optimizer.param_groups]
        for optimizer in job.optimizers
    ]


def _require_reshardable(what: str, tensor: torch.Tensor, param: torch.Tensor) -> None:
    placements = [getattr(each, "placements", None) for each in (tensor, param)]
    if any(placements) and (placements[0] != placements[1] or tensor.shape != param.shape):
        raise CheckpointFixError(f"the optimizer's {what} is not sharded as its parameter is")


def _require_same_parameters(saved: State, live: set[str], kept: Collection[str]) -> None:
    trained = {name for group in saved["param_groups"] for name in group["params"]}
    for names, side in ((live - trained, "job's"), (trained - live, "checkpoint's")):
        if names := names.difference(kept):
            raise CheckpointFixError(
                f"only the {side} optimizer trains {some_of(names)}. To start the optimizer "
                "afresh, load with weights_only=True"
            )


def _take_match(unused: list[State], members: Collection[str], kept: Collection[str]) -> State:
    """By the parameters, so the order of groups may change. A group of kept ones may be new."""
    wanted = set(members).difference(kept)
    for number, group in enumerate(unused):
        if set(group["params"]).difference(kept) == wanted:
            return unused.pop(number) if wanted or not members else {}
    if wanted:
        raise CheckpointFixError(
            f"this job has a parameter group of {some_of(wanted)}, but no group in the checkpoint "
            "holds exactly those parameters. Group them as in the saved run, or start the "
            "optimizer afresh with weights_only=True"
        )
    return {}


def _settings(live: State, saved: State) -> State:
    """A setting that the checkpoint's release of torch did not have stays as it is."""
    if saved and (odd := _KINDS & (live.keys() ^ saved.keys())):
        raise CheckpointFixError(
            f"the checkpoint holds another kind of optimizer's state: only one of the two has the "
            f"settings {some_of(odd)}. To start the optimizer afresh, load with weights_only=True"
        )
    settings = live | with_live_flags(live, saved)
    for key, value in live.items():
        if isinstance(value, torch.Tensor) and isinstance(settings[key], torch.Tensor):
            settings[key] = settings[key].to(value.device)
    return {key: value for key, value in settings.items() if key not in ("params", "param_names")}
