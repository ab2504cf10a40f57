"""Reads Megatron-LM's `args` and the configs of it and of Bridge, as plain values by name."""

import argparse
import contextlib
import dataclasses
import enum
import hashlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from . import harmless

_DEPTH = 3  # As in `model.transformer.wide_residual.num_streams`.
_PATH = re.compile(r"[/~]|\.+/|.*://")
# Text that is neither long enough to flood a line nor looks like a key.
_SHOWN = re.compile(r"(?!.*[A-Za-z0-9]{24})[\w .,:*+()\[\]-]{0,60}")


def option(options: Any, name: str) -> Any:
    """One value, wherever this release keeps it."""
    sections = ("train", "checkpoint", "scheduler", "tokenizer")
    holders = (getattr(_config(options), section, None) for section in sections)
    return next((getattr(h, name) for h in (*holders, options) if hasattr(h, name)), None)


def is_of_bridge(options: Any) -> bool:
    return dataclasses.is_dataclass(options)


def read(options: Any, megatrons_only: bool) -> dict[str, Any]:
    """All that are not harmless. `megatrons_only` leaves out those that a framework adds."""
    found = dict(_fields(_config(options)))
    if not is_of_bridge(options):
        known = _megatrons_options() if megatrons_only else vars(options)
        found |= {name: value for name, value in vars(options).items() if name in known}
    values = {}
    for path, value in found.items():
        name = name_of(path)
        if harmless.SECRET.match(name) and not isinstance(value, int | float):
            continue
        chooses_data = bool(harmless.OF_DATA.match(name))
        if chooses_data or not harmless.is_harmless(name):
            if name == "activation_func":  # Other functions are hooks, set as the job goes.
                value = getattr(value, "__name__", ...)
            if (value := _plain(value, chooses_data)) is not ...:
                values[path] = value
    return values


def name_of(path: str) -> str:
    return path.rpartition(".")[2]


def _config(options: Any) -> Any:
    """From 0.20.1, Megatron-LM has one beside `args`, and a script may change either."""
    if is_of_bridge(options):
        return options
    with contextlib.suppress(KeyError, AttributeError, AssertionError):
        return sys.modules["megatron.training.global_vars"].get_run_config()
    return None


def _fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(config) if dataclasses.is_dataclass(config) else ():
        value = getattr(config, field.name, None)
        if harmless.HARMLESS_SECTIONS.match(field.name):
            continue
        if not dataclasses.is_dataclass(value):
            yield prefix + field.name, value
        elif prefix.count(".") < _DEPTH and not isinstance(value, type):
            yield from _fields(value, f"{prefix}{field.name}.")


def _megatrons_options() -> set[str]:
    parser = argparse.ArgumentParser()
    sys.modules["megatron.training.arguments"].add_megatron_arguments(parser)
    return {action.dest for action in parser._actions}


def _plain(value: Any, with_paths: bool) -> Any:
    """`...` for what cannot be compared between two processes."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, list | tuple):
        items = [_plain(item, with_paths) for item in value]
        return ... if ... in items else items if len(repr(items)) < 100 else _digest(items)
    if isinstance(value, str):
        if _PATH.match(value) and not with_paths:
            return ...
        return value if _SHOWN.fullmatch(value) else _digest(value)
    if isinstance(value, float) and value - value != 0:  # JSON has neither NaN nor infinity.
        return str(value)
    return value if value is None or isinstance(value, int | float) else ...


def _digest(value: Any) -> str:
    return f"#{hashlib.blake2b(ascii(value).encode(), digest_size=4).hexdigest()}"
