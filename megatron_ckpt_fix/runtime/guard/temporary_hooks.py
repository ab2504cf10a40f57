"""Hooks on a job's own objects, which are all removed together."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch


class Hooks:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._is_open = True

    def before_forward(
        self, model: torch.nn.Module, action: Callable[[torch.nn.Module], None]
    ) -> None:
        def hook(module: torch.nn.Module, _: Any) -> None:
            if module is model:  # A deep copy of the model has the hook too.
                action(module)

        self._undo.enter_context(model.register_forward_pre_hook(torch.compiler.disable(hook)))

    def before_call(self, owner: Any, method: str, action: Callable[[], None]) -> None:
        own, original = vars(owner).get(method), getattr(owner, method)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_open:  # Another's wrapper may still hold this one.
                action()
            return original(*args, **kwargs)

        def restore() -> None:
            if vars(owner).get(method) is not watched:
                return
            if own:
                setattr(owner, method, own)
            else:
                delattr(owner, method)

        setattr(owner, method, watched)
        self._undo.callback(restore)

    def close(self) -> None:
        self._is_open = False
        self._undo.close()
