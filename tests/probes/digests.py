"""SHA-256 of the live training state. It shares no code with the guard and the traces."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch


def fingerprint(model: torch.nn.Module, optimizer: Any, losses: Any) -> dict[str, str]:
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    outer = [part.optimizer for part in parts if part.optimizer]  # None if it trains nothing.
    inner = [sub for each in outer for sub in getattr(each, "sub_optimizers", [each])]
    owned = [
        (param, each.state.get(param, {}), group, each)
        for each in inner
        for group in each.param_groups
        for param in group["params"]
    ]
    groups = [group for each in outer for group in each.param_groups if group["params"]]
    components = {
        "loss": losses,
        "weights": model.parameters(),
        "master weights": (t for p, state, *_ in owned for t in (p, state.get("master_param"))),
        "first moments": (
            _moment(p, state, "exp_avg", "momentum_buffer") for p, state, *_ in owned
        ),
        "second moments": (_moment(p, state, "exp_avg_sq") for p, state, *_ in owned),
        "steps": (_step(each, state, group) for _, state, group, each in owned),
        "learning rate": (group["lr"] for group in groups),
        "group settings": map(_settings, groups),
        "loss scale": [optimizer.get_loss_scale()],
    }
    return {name: digest(values) for name, values in components.items()}


def _moment(param: torch.Tensor, state: dict[str, Any], *names: str) -> torch.Tensor:
    """State that has not been created yet will start from zero."""
    found = [state[name] for name in names if name in state]
    return found[0] if found else torch.zeros_like(param, dtype=torch.float32)


def _step(optimizer: Any, state: dict[str, Any], group: dict[str, Any]) -> int:
    per_parameter = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    return int((state if per_parameter else group).get("step", 0))


def _settings(group: dict[str, Any]) -> list[tuple[str, Any]]:
    # Offload's two classes are here only as a side effect: it reads them from its defaults.
    skipped = ("params", "cpu_optimizer_cls", "gpu_optimizer_cls")
    return sorted(item for item in group.items() if item[0] not in skipped)


def digest(values: Iterable[Any]) -> str:
    sha = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            sha.update(str(value.dtype).encode())
            copy = value.detach().to("cpu", copy=True)  # numpy() forbids resizing the storage.
            sha.update(copy.reshape(-1).view(torch.uint8).numpy().data)
        else:
            sha.update(repr(value).encode())
    return sha.hexdigest()
