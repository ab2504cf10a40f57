"""Decides which Adam class Megatron's own imports will find, so it must run before them."""

import builtins
import importlib
import importlib.machinery
import importlib.metadata
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from . import adam_kernels

_TE = "transformer_engine.pytorch.optimizers"
_APEX = "apex.optimizers"


class FusedAdam(torch.optim.Optimizer):
    """A stand-in with the state of Apex's: fp32 moments, and a step in each group with parameters.

    It takes only the options of Apex's that Megatron gives, and stores the same ones in its groups.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        capturable: bool = False,
    ) -> None:
        if capturable:
            raise NotImplementedError("the stand-in for FusedAdam cannot be captured in a graph")
        stored = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, stored | {"weight_decay": weight_decay})
        self.adam_w_mode = adam_w_mode

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["params"]:
                group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                if param.grad is not None:
                    self._update(param, group)

    def _update(self, param: torch.Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[param]):
            for moment in ("exp_avg", "exp_avg_sq"):
                state[moment] = torch.zeros_like(param, dtype=torch.float32)
        tensors: list[Any] = [[param.grad], [param], [state["exp_avg"]], [state["exp_avg_sq"]]]
        settings = group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode
        adam_kernels.multi_tensor_adam(
            0, None, tensors, *settings, group["bias_correction"], group["weight_decay"]
        )


def hide_installed() -> None:
    """Megatron then falls back to torch's AdamW."""
    modules: dict[str, Any] = sys.modules
    modules.update(transformer_engine=None, apex=None)


def use_installed() -> str | None:
    """Name the library that Megatron will pick on a GPU, if any."""
    for package, library in ((_TE, "Transformer Engine"), (_APEX, "Apex")):
        try:
            importlib.import_module(f"{package}.fused_adam")
        except ImportError:
            continue
        except (OSError, RuntimeError):  # Its kernels are missing, which would stop Megatron too.
            modules: dict[str, Any] = sys.modules
            modules[package.partition(".")[0]] = None
            continue
        return f"{library}'s FusedAdam"
    return None


def use_without_kernels() -> str:
    """Offer Transformer Engine's own class if it is installed, or else the stand-in."""
    spec = importlib.machinery.PathFinder.find_spec("transformer_engine")
    hide_installed()
    if spec and spec.submodule_search_locations:
        folder = Path(next(iter(spec.submodule_search_locations)), "pytorch", "optimizers")
        try:
            _offer(_TE, _load_te_class(folder))
        except ImportError as error:
            unusable = f"Transformer Engine's does not load without a GPU: {error}"
        else:
            return "Transformer Engine's FusedAdam, with stand-in kernels"
    else:
        unusable = "Transformer Engine is not installed"
    # Under Apex's name, so that checkpoints name the class as real ones do.
    _offer(_APEX, type("FusedAdam", (FusedAdam,), {"__module__": f"{_APEX}.fused_adam"}))
    return f"a stand-in for FusedAdam ({unusable})"


def tell_optimizer_the_version() -> None:
    """Megatron takes a hidden Transformer Engine for an old one, and would store no remainders."""
    if _TE not in sys.modules or sys.modules.get("transformer_engine") is not None:
        return
    from megatron.core import optimizer
    from packaging.version import Version

    installed = Version(importlib.metadata.version("transformer-engine"))
    optimizer.is_te_min_version = optimizer.optimizer_config.is_te_min_version = lambda version: (
        installed >= Version(version)
    )


def _offer(package: str, adam: type) -> None:
    """Satisfy `from package import FusedAdam`, while importing its top package still fails."""
    visible = types.ModuleType(package)
    vars(visible).update(FusedAdam=adam, FusedSGD=torch.optim.SGD)
    sys.modules[package] = sys.modules[adam.__module__] = visible
    real_import = builtins.__import__

    def import_for_pickle(name: str, *args: Any, **kwargs: Any) -> types.ModuleType:
        """To store the class, pickle would import the top package."""
        return visible if name == adam.__module__ else real_import(name, *args, **kwargs)

    vars(builtins)["__import__"] = import_for_pickle


def _load_te_class(folder: Path) -> type:
    """Import the class's file alone, since its packages set up a GPU when they are imported."""
    dtypes = types.SimpleNamespace(kFloat32=None)  # Only the FP8 kernel reads these.
    names = ("Float8Tensor", "Float8Quantizer", "QuantizedTensor")
    quantized = {name: type(name, (), {}) for name in names}
    absent = ("fp8", "capturable", "capturable_master")
    contents: dict[str, dict[str, Any]] = {
        "transformer_engine": {},
        "transformer_engine.pytorch": {},
        "transformer_engine.pytorch.constants": {"DType": dtypes},
        "transformer_engine.pytorch.quantized_tensor": quantized,
        "transformer_engine.pytorch.tensor.float8_tensor": quantized,
        _TE: {"__path__": [str(folder)]},
        "transformer_engine_torch": {
            "DType": dtypes,
            "multi_tensor_adam": adam_kernels.multi_tensor_adam,
            "multi_tensor_adam_param_remainder": adam_kernels.multi_tensor_adam_param_remainder,
            **{f"multi_tensor_adam_{kernel}": None for kernel in absent},
        },
    }
    modules = {name: types.ModuleType(name) for name in contents}
    for name, module in modules.items():
        vars(module).update(contents[name])
    importlib.import_module("torch.distributed._tensor")  # Else the patch's exit would unload it.
    with mock.patch.dict(sys.modules, modules):
        adam: type = importlib.import_module(f"{_TE}.fused_adam").FusedAdam
    return adam
