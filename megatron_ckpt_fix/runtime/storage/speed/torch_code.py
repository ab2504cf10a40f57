"""Runs torch's own functions with one step exchanged, and leaves torch itself as it is."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def are_of(module: ModuleType, *functions: Any) -> bool:
    """False if a framework has replaced one. `functools.wraps` does not copy what this reads."""
    return all(getattr(function, "__globals__", None) is vars(module) for function in functions)


def calling(function: Any, **steps: Any) -> Callable[..., Any]:
    """A copy of the function, in which these global names mean something else."""
    names = function.__globals__ | steps
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
