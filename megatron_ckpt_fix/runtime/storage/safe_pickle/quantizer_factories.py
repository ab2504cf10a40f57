"""Which functions Transformer Engine's `CustomRecipe` may bring along in an `_extra_state`."""

import types

from .imported import find

_OPTIONS = ("fp8_quantizer_factory", "fp4_quantizer_factory")


def is_quantizer_factory(module: str, name: str) -> bool:
    """One that this job's own arguments name, or an imported function of a `role` alone."""
    args = find("megatron.training.global_vars", "_GLOBAL_ARGS")
    if any(getattr(args, option, None) == f"{module}.{name}" for option in _OPTIONS):
        return True
    function = find(module, name)
    if type(function) is not types.FunctionType:
        return False
    return function.__code__.co_varnames[: function.__code__.co_argcount] == ("role",)
