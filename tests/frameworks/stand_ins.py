"""Lets a framework be imported without a GPU, and without what no checkpoint needs."""

import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch


class _Anything(type):
    """Serves as a base class, an annotation, a decorator or a function."""

    def __getattr__(cls, name):
        if name.startswith("__") or cls.__module__ != __name__:  # A real subclass invents nothing.
            raise AttributeError(name)
        return _anything(name)

    def __getitem__(cls, parameters):
        return cls

    def __call__(cls, *args, **kwargs):
        if cls.__module__ != __name__:
            return super().__call__(*args, **kwargs)
        decorates = len(args) == 1 and isinstance(args[0], type | types.FunctionType)
        return args[0] if decorates else mock.MagicMock()


def _anything(name):
    return _Anything(name, (), {"__module__": __name__})


class _Module(types.ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _anything(name))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self._prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def replace(*packages):
    """Call it after importing Megatron, which would take a stand-in for the real package."""
    sys.meta_path.insert(0, _Finder(packages))


def show_device_to(framework):
    """The selftest's device exists for Megatron alone, and torch must still see none."""

    def is_shown():
        caller = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
        return caller in (framework, "megatron")

    torch.cuda.is_available = lambda: is_shown()
    torch.cuda.device_count = lambda: int(os.getenv("WORLD_SIZE", "1")) * is_shown()
    torch.cuda.mem_get_info = lambda *args: (2**34, 2**34)
    torch.cuda.ipc_collect = lambda: None
