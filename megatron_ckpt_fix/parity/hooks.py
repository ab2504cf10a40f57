"""Connects a recorder to torch and Megatron, as they are imported. Only a traced job has these."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine.import_hook import PostImportHook
from ..runtime.paths import STAGING, AnyPath, is_local

if TYPE_CHECKING:
    from .recorder import Recorder

_Around = Callable[..., contextlib.AbstractContextManager[Any]]


class Tracing:
    """Lasts for the rest of the process."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder = Path(folder)
        self._has_megatron_optimizer = False
        self._plain_update = contextlib.ExitStack()
        self._watchers: dict[str, Callable[[Any], None]] = {
            "torch": self._watch_torch,
            "megatron.core.optimizer.optimizer": self._watch_optimizers,
            "megatron.core.optimizer_param_scheduler": self._watch_scheduler,
            "megatron.core.dist_checkpointing.strategies.torch": self._watch_checkpoints,
            "megatron_ckpt_fix.pytorch": self._watch_plain_checkpoints,
        }
        PostImportHook(set(self._watchers), self._watch).install()
        for module in self._watchers.keys() & sys.modules.keys():
            self._watch(module)

    @functools.cached_property
    def recorder(self) -> "Recorder":
        from .recorder import Recorder  # Here, since it imports torch.

        return Recorder(self._folder)

    def _watch(self, module: str) -> None:
        self._watchers[module](sys.modules[module])

    def _watch_torch(self, torch: Any) -> None:
        def before_call(module: Any, args: Any) -> None:
            if not torch.compiler.is_compiling():
                self.recorder.before_call(module)

        def after_call(*call: Any) -> None:
            if not torch.compiler.is_compiling():
                self.recorder.after_call(*call)

        def before_loading(optimizer: Any, state_dict: Any) -> None:
            if state_dict.get("state") and not self._has_megatron_optimizer:
                self.recorder.checkpoint("load", "")  # From where, only the loop knows.

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            # torch's state-dict helpers create state by a step at a rate of zero.
            is_real = self.recorder.has_seen_forward or any(
                group.get("lr", 1) for group in optimizer.param_groups
            )
            if is_real and not self._has_megatron_optimizer:
                self._plain_update.enter_context(self.recorder.update(optimizer))

        def before_rescaling(*_: Any, **__: Any) -> None:
            if self.recorder.has_seen_forward and not self._has_megatron_optimizer:
                with self.recorder.update(None):  # The scaler has skipped it.
                    pass

        _before(torch.amp.GradScaler, "update", before_rescaling)
        _before(torch.optim.Optimizer, "load_state_dict", before_loading)
        # For all modules: a hook on the user's own would stop them from being pickled.
        modules = torch.nn.modules.module
        modules.register_module_forward_pre_hook(before_call)
        modules.register_module_forward_hook(after_call, with_kwargs=True, always_call=True)
        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(before_step)
        hooks.register_optimizer_step_post_hook(lambda *_: self._plain_update.close())

    def _watch_optimizers(self, module: Any) -> None:
        def created(*_: Any, **__: Any) -> None:
            self._has_megatron_optimizer = True  # torch's optimizers are only its tools now.

        _before(module.MegatronOptimizer, "__init__", created)
        for each in list(vars(module).values()):
            if isinstance(each, type) and issubclass(each, module.MegatronOptimizer):
                _wrap(each, "step", lambda optimizer, *_, **__: self.recorder.update(optimizer))

    def _watch_scheduler(self, module: Any) -> None:
        from ..runtime.guard.participants import make_known

        _before(module.OptimizerParamScheduler, "step", lambda each, *_, **__: make_known(each))

    def _watch_checkpoints(self, module: Any) -> None:
        def note(event: str, *args: Any, **kwargs: Any) -> None:
            self.recorder.checkpoint(event, _published(kwargs.get("checkpoint_dir") or args[2]))

        _before(module.TorchDistLoadShardedStrategy, "load", functools.partial(note, "load"))
        for method in ("save", "async_save"):
            _before(module.TorchDistSaveShardedStrategy, method, functools.partial(note, "save"))

    def _watch_plain_checkpoints(self, module: Any) -> None:
        def note(event: str, path: AnyPath, *_: Any, **__: Any) -> None:
            self.recorder.checkpoint(event, _published(path))

        for function in ("save", "load"):
            _before(module, function, functools.partial(note, function))


def _published(folder: Any) -> str:
    if not is_local(folder):
        return str(folder)
    path = Path(os.path.realpath(folder))
    return str(path.parent if path.name.startswith(STAGING) else path)


def _before(owner: Any, method: str, action: Callable[..., object]) -> None:
    _wrap(owner, method, lambda *args, **kwargs: contextlib.nullcontext(action(*args, **kwargs)))


def _wrap(owner: Any, method: str, around: _Around) -> None:
    """The fixes find their functions through `functools.wraps`."""
    if original := vars(owner).get(method):

        @functools.wraps(original)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with around(*args, **kwargs):
                return original(*args, **kwargs)

        setattr(owner, method, traced)
