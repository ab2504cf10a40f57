"""What the next update will really use, read from the live objects and not from a state dict."""

from typing import Any, NamedTuple

import torch

_RATES = ("lr", "max_lr", "min_lr")
# Nothing reads offload's classes from a group, and a load may bring them back as mere names.
_NO_SETTINGS = ("params", *_RATES, "cpu_optimizer_cls", "gpu_optimizer_cls")
# Megatron's lists of model parameters, each with the list of what stands in for them.
_STAND_INS = (
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
    ("model_float16_groups", "shard_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
)


class Slot(NamedTuple):
    """A model parameter, or a flat run of it, as an optimizer holds it."""

    param: torch.Tensor
    start: int
    updated: torch.Tensor  # What `optimizer` was given: with offload, the host's copy.
    optimizer: Any
    group: dict[str, Any]  # The one that the scheduler writes to.
    inner_group: dict[str, Any]

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.optimizer.state.get(self.updated, {})
        return state

    @property
    def master(self) -> torch.Tensor | None:
        """None stands for zeros."""
        if not getattr(self.optimizer, "master_weights", False):
            return self.updated
        if "master_param" in self.state or self.updated.dtype == torch.float32:
            master: torch.Tensor = self.state.get("master_param", self.updated)
            return master
        # As Transformer Engine will create it.
        has_remainders = getattr(self.optimizer, "store_param_remainders", False)
        is_zero = has_remainders and self.updated.dtype == torch.bfloat16
        return None if is_zero else self.updated.float()

    @property
    def step(self) -> int:
        if self._counts_in_group:  # Offload copies the outer group over the inner at each update.
            return int(self.group.get("step", self.inner_group.get("step", 0)))
        return int(self.state.get("step", 0))

    @property
    def rates(self) -> dict[str, Any]:
        return plain({name: self.group[name] for name in _RATES if name in self.group})

    @property
    def settings(self) -> dict[str, Any]:
        """A `step` is among them only where it is a copy, and not the counter itself."""
        found = plain({k: v for k, v in self.group.items() if k not in _NO_SETTINGS})
        step = found.pop("step", None)
        if step and not (self._counts_in_group and self.group is self.inner_group):
            found["step"] = int(step)  # It goes through a checkpoint as a float.
        return found

    @property
    def _counts_in_group(self) -> bool:
        """As the fused optimizers do, even where a load has left a step in their state."""
        is_native = isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW)
        return not is_native and ("step" in self.inner_group or "step" not in self.state)


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizers in a chain of Megatron's, or the optimizer itself."""
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [part for each in optimizer.chained_optimizers for part in parts_of(each)]


def is_spread(part: Any) -> bool:
    """Whether it is the distributed optimizer, which gives each rank flat runs of parameters."""
    return hasattr(part, "model_param_gbuf_map")


def slots_of(part: Any) -> list[Slot]:
    """Takes one of `parts_of`, or a plain torch optimizer."""
    outer = part if isinstance(part, torch.optim.Optimizer) else part.optimizer
    if outer is None:
        return []
    model_params = {
        id(stand_in): param
        for names in _STAND_INS
        for groups in zip(*(getattr(part, name, ()) for name in names), strict=True)
        for param, stand_in in zip(*groups, strict=True)
    }
    updaters = {
        id(param): (inner, group)
        for inner in getattr(outer, "sub_optimizers", [outer])
        for group in inner.param_groups
        for param in group["params"]
    }
    copies = getattr(outer, "param_to_inner_param", {})
    slots = []
    for group in outer.param_groups:
        for held in group["params"]:
            param, updated = model_params.get(id(held), held), copies.get(held, held)
            start = part._get_model_param_range_map(param)["param"].start if is_spread(part) else 0
            inner, inner_group = updaters[id(updated)]
            slots.append(Slot(param, start, updated, inner, group, inner_group))
    return slots


def weights_of(models: list[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Parameters, and the buffers that belong in a checkpoint. The rest are caches."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for number, model in enumerate(models):
        for path, module in model.named_modules(prefix=f"model{number}" if number else ""):
            for name, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    found.setdefault(id(tensor), (f"{path}.{name}".lstrip("."), tensor))
    return dict(found.values())


def scaler_of(part: Any) -> dict[str, Any]:
    scaler = getattr(part, "grad_scaler", None)
    return plain(scaler.state_dict() | {"scale": scaler.scale}) if scaler else {}


def plain(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that are numbers, text or lists of them, as JSON would give them back."""
    return {str(k): value for k, v in settings.items() if (value := _plain(v)) is not ...}


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else ...
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return ... if ... in items else items
    return value if value is None or isinstance(value, int | float | str) else ...


def buffers_moved_by_passes(models: list[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Saved buffers that a step's forward and backward passes change, before its update."""
    found = {}
    for index, model in enumerate(models):
        for path, module in model.named_modules():
            if not module.training or getattr(module, "frozen_expert_bias", False):
                continue
            names = {"running_mean", "running_var", "num_batches_tracked"}
            names |= {"qb_beta", "qb_bin_bounds"}  # Of quantile balancing.
            rate = getattr(getattr(module, "config", None), "moe_router_bias_update_rate", 0)
            if rate or getattr(module, "qb_bin_bounds", None) is not None:
                names.add("expert_bias")
            for name, buffer in module.named_buffers(recurse=False):
                if name in names:
                    found[f"{index}.{path}.{name}"] = buffer
    return found


def delays_fp8_scaling(models: list[torch.nn.Module]) -> bool:
    """Then the passes also change the scales, which are in no buffer."""
    return any(
        getattr(config, "fp8", None) and getattr(config, "fp8_recipe", "delayed") == "delayed"
        for config in (getattr(model, "config", None) for model in models)
    )
