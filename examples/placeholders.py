"""Lets Megatron-Bridge be imported without the GPU packages that a plain GPT never calls.

Only Bridge's own import statements get a placeholder. In `sys.modules`, megatron-core would take
one for the real package and choose its GPU code.
"""

import builtins
import functools
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock

_PACKAGES = (
    "PIL",
    "datasets",
    "diffusers",
    "fla",
    "megatron.energon",
    "modelopt",
    "nvidia_resiliency_ext",
    "torch.utils.tensorboard",
    "torchvision",
    "transformer_engine",
    "webdataset",
)
# The loop does call these two of ModelOpt's, which serve only distilled or quantised models.
_IDLE = ("get_tensor_shapes_adjust_fn_for_distillation", "save_sharded_modelopt_state")


class _Placeholder(type):
    """Serves as a module, a base class or an annotation. Calling one is an error."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or cls.__module__ != __name__:  # A real subclass invents nothing.
            raise AttributeError(name)
        if name in _IDLE:
            return lambda *args, **kwargs: None
        return _placeholder(f"{cls.__name__}.{name}")

    def __getitem__(cls, parameters: Any) -> type:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{cls.__name__} needs a package that is only a placeholder")


@functools.cache
def _placeholder(name: str) -> type:
    return _Placeholder(name, (), {"__module__": __name__})


@functools.cache
def install() -> None:
    real_import = builtins.__import__

    def import_for_bridge(
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> Any:
        by_bridge = str((globals or {}).get("__name__")).startswith("megatron.bridge")
        if by_bridge and not level and any(f"{name}.".startswith(f"{p}.") for p in _PACKAGES):
            return _placeholder(name if fromlist else name.partition(".")[0])
        module = real_import(name, globals, locals, fromlist, level)
        if by_bridge and fromlist and name == "megatron.core.extensions.transformer_engine":
            # Without Transformer Engine its classes are mock objects, unfit as base classes.
            mocks = [key for key, value in vars(module).items() if isinstance(value, mock.Mock)]
            return types.SimpleNamespace(**vars(module) | {key: _placeholder(key) for key in mocks})
        return module

    vars(builtins)["__import__"] = import_for_bridge
