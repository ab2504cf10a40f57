"""A rank's position in the data: the loader's state, and what that leaves out."""

import functools
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..runtime import kinds, log
from ..runtime.trees import leaves
from ._first_pass import FirstPass, stop_watching

_PATHS = "sampler", "batch_sampler", "batch_sampler.sampler", "dataset"
_FORGETFUL = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


def position_of(data: Any) -> dict[str, Any]:
    epochs = {path: holder.epoch for path, holder in _epoch_holders(data).items()}
    state = data.state_dict()  # It may start the loader, which draws from its generators.
    generators = {path: each.get_state() for path, each in _generators(data).items()}
    return {"state": state, "epochs": epochs, "generators": generators}


def set_position(data: Any, position: dict[str, Any], extra: dict[str, Any]) -> None:
    stop_watching(data)
    holders = {p: each for p, each in _epoch_holders(data).items() if p in position["epochs"]}
    for path, holder in holders.items():  # The loop would set them too late.
        holder.set_epoch(position["epochs"][path])
    data.load_state_dict(position["state"])
    # This makes a StatefulDataLoader start its iterator now. That draws a seed from torch's
    # generator, which the run that was never stopped does not do at this point.
    data.state_dict()
    if _is_stateful_data_loader(data):
        _restore_generators(data, position)
        _warn_of_lost_order(data, "generators" in position)
        if data._iterator._num_yielded:
            knows_epoch = any("epoch" in str(path).lower() for path, _ in leaves(extra))
            FirstPass(data, list(holders.values()), knows_epoch).watch()


def _restore_generators(loader: Any, position: dict[str, Any]) -> None:
    """torchdata rewinds one to the epoch's start, and does not repeat every draw since."""
    generators = _generators(loader)
    for path, state in position.get("generators", {}).items():
        if path in generators:
            generators[path].set_state(state.clone())
    shuffles = "" in generators and generators[""] is generators.get("sampler")
    if "generators" not in position and shuffles and not loader.num_workers:
        torch.empty((), dtype=torch.int64).random_(generator=generators[""])  # The pass's seed.


def _warn_of_lost_order(loader: Any, has_generators: bool) -> None:
    """torch's own random samplers have no state, so torchdata has just shuffled them anew."""
    for sampler in _parts(loader).values():
        if isinstance(sampler, _FORGETFUL) and not hasattr(sampler, "state_dict"):
            done = loader._iterator._num_yielded
            has_shuffled = done or loader.num_workers
            # Its own generator is drawn from again as the pass ends.
            is_lost = sampler.generator and not (has_generators and loader._iterator._finished)
            if is_lost or (has_shuffled and done < len(loader)):
                log.warn(
                    f"the resume is not exact, since torch's {type(sampler).__name__} cannot "
                    "restore its order of samples. Give the loader shuffle=True, or a sampler that "
                    "has `set_epoch` or `state_dict`",
                    kinds.DATA,
                )
            return


def _parts(data: Any) -> dict[str, Any]:
    return {
        path: functools.reduce(lambda each, name: getattr(each, name, None), path.split("."), data)
        for path in _PATHS
    }


def _epoch_holders(data: Any) -> dict[str, Any]:
    """Such as a `DistributedSampler`, whose order depends on an epoch that no state dict has."""
    return {
        path: part
        for path, part in _parts(data).items()
        if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), int)
    }


def _generators(data: Any) -> dict[str, torch.Generator]:
    owners = {"": data} | _parts(data) if _is_stateful_data_loader(data) else {}
    found = {path: getattr(owner, "generator", None) for path, owner in owners.items()}
    return {
        path: each
        for path, each in found.items()
        if isinstance(each, torch.Generator) and each is not torch.default_generator
    }


def _is_stateful_data_loader(data: Any) -> bool:
    """By name, since torchdata is optional. One that has not started is left alone."""
    is_one = any(kind.__name__ == "StatefulDataLoader" for kind in type(data).__mro__)
    return is_one and hasattr(getattr(data, "_iterator", None), "_finished")
