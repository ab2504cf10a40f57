"""Stands in for a GPU, so that unmodified Megatron runs on CPU tensors over gloo."""

import collections
import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # It inspects the real torch.cuda on import, so it must come first.
import torch.distributed as dist
import torch.nn.functional as F

DEVICE = "cpu:0"  # Valid everywhere, yet distinct from a deliberate "cpu".
_GENERATOR = torch.Generator()  # The device's random stream; the host keeps the default one.
_DROPOUTS = {F.dropout, torch.dropout, torch.native_dropout}
_RANDOM_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}
_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "bernoulli_"}
_OF_INTEREST = {"cuda", "record_stream", "type", "to", "dropout", "native_dropout", *_RANDOM_FILLS}
_KEEPING_MARK = "detach", "clone", "float"


@functools.cache
def install() -> None:
    """Changes torch for the rest of the process. Call it before importing Megatron."""
    torch.compiler.set_stance("force_eager")
    vars(dist).update(
        init_process_group=_over_gloo(dist.init_process_group), new_group=_over_gloo(dist.new_group)
    )
    vars(dist)["all_to_all_single"] = _with_sizes_as_lists(dist.all_to_all_single)
    vars(dist)["all_gather"] = _with_unequal_sizes(dist.all_gather)
    _replace_cuda()
    _mark_host_copies()
    _enter_mode()


@contextlib.contextmanager
def stepping_aside() -> Iterator[None]:
    """For timing a save or a load: torch's calls go straight to torch, as they do on a GPU.

    Meanwhile nothing may draw random numbers, name "cuda" as a device, or offload to the host.
    """
    members = {name: vars(torch.Tensor)[name] for name in (*_KEEPING_MARK, "is_cuda")}
    for name in members:
        delattr(torch.Tensor, name)
    try:
        with (
            torch.overrides._pop_mode_temporarily(),
            mock.patch.object(torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor),
            mock.patch.object(torch.cuda, "current_device", _constant("cpu")),
        ):
            yield
    finally:
        for name, member in members.items():
            setattr(torch.Tensor, name, member)


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Stream:
    """A stream or event of a device that has always finished its work."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "_Stream"]:
        return _constant(self)

    def elapsed_time(self, other: "_Stream") -> float:
        return 0.0


def _names_device(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith(("cuda", DEVICE))


@contextlib.contextmanager
def _device_random_stream() -> Iterator[None]:
    """Dropout accepts no generator, so the default one borrows the device's state."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(_GENERATOR.get_state())
    try:
        yield
    finally:
        _GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _fills_device_tensor(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if getattr(func, "__name__", "") not in _RANDOM_FILLS:
        return False
    tensor = args[0] if args else kwargs["tensor"]
    return getattr(tensor.untyped_storage(), "_on_device", False)


class _DeviceMode(torch.overrides.TorchFunctionMode):
    """Turns requests for the device into CPU ones, and picks the generator a GPU would use."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and getattr(func, "__name__", "") not in _OF_INTEREST:
            return func(*args)
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.record_stream:
            return None
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            # The optimizer recognises parameters by their CUDA type names.
            return func(*args).replace("torch.", "torch.cuda.")
        if func is torch.Tensor.to:
            args = tuple("cpu" if _names_device(arg) else arg for arg in args)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if on_device := _names_device(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if (
            func in _DROPOUTS
            or (on_device and func in _RANDOM_FACTORIES)
            or _fills_device_tensor(func, args, kwargs)
        ):
            with _device_random_stream():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if on_device and func is torch.empty:  # Marked on the storage, which Parameter() keeps.
            result.untyped_storage()._on_device = True
        return result


def _enter_mode() -> None:
    """A mode is suspended inside the calls that it handles, so enter it again for `backward`."""
    run_backward = vars(torch.autograd)["_engine_run_backward"]

    def run_backward_in_mode(*args: Any, **kwargs: Any) -> Any:
        modes = torch.overrides._get_current_function_mode_stack()
        active = any(isinstance(mode, _DeviceMode) for mode in modes)
        with contextlib.nullcontext() if active else _DeviceMode():
            return run_backward(*args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = run_backward_in_mode
    _DeviceMode().__enter__()


def _called_from(*packages: str) -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in packages


def _device_count() -> int:
    return int(os.getenv("WORLD_SIZE", "1")) * _called_from("megatron", "nvidia_resiliency_ext")


def _replace_cuda() -> None:
    cuda = vars(torch.cuda)
    # Megatron insists on a GPU, while torch itself must go on knowing that there is none.
    cuda.update(
        is_available=lambda: _called_from("megatron"),
        device_count=_device_count,
        Stream=_Stream,
        Event=type("_Event", (_Stream,), {}),
        _lazy_call=lambda function, **kwargs: function(),
        default_generators=collections.defaultdict(lambda: _GENERATOR),
    )
    answers: dict[str, Any] = {
        "current_device": DEVICE,
        "set_device set_stream synchronize empty_cache reset_peak_memory_stats _lazy_init": None,
        "current_stream default_stream": _Stream(),
        "stream": contextlib.nullcontext(),
        "is_current_stream_capturing": False,
        "get_device_name": "cpu",
        "get_device_capability": (8, 0),
        "get_device_properties": SimpleNamespace(major=8, minor=0, total_memory=2**34),
        "memory_stats": collections.defaultdict(int),
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
        "device_memory_used": 0,
    }
    for names, answer in answers.items():
        # Dynamo refuses one function object under two names.
        cuda.update({name: _constant(answer) for name in names.split()})
    vars(torch.cuda.nvtx).update(range_push=_constant(None), range_pop=_constant(None))
    for module in (cuda, vars(torch.cuda.random)):
        module.update(
            manual_seed=lambda seed: _GENERATOR.manual_seed(seed),
            manual_seed_all=lambda seed: _GENERATOR.manual_seed(seed),
            initial_seed=lambda: _GENERATOR.initial_seed(),
            get_rng_state=lambda *args, **kwargs: _GENERATOR.get_state(),
            set_rng_state=lambda state, *args, **kwargs: _GENERATOR.set_state(state),
        )


def _mark_host_copies() -> None:
    """CPU offload sorts tensors by `is_cuda`: true for it, except on the copies that it pinned."""

    def is_cuda(tensor: Any) -> bool:
        asker = sys._getframe(1).f_code.co_filename
        return "cpu_offloading" in asker and not getattr(tensor, "_host", False)

    def pin_memory(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        tensor._host = True
        return tensor

    def keeping_mark(name: str) -> Callable[..., Any]:
        real = getattr(torch._C.TensorBase, name)

        def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            result = real(tensor, *args, **kwargs)
            if getattr(tensor, "_host", False):
                result._host = True
            return result

        return method

    members: dict[str, Any] = {name: keeping_mark(name) for name in _KEEPING_MARK}
    members.update(is_cuda=property(is_cuda), pin_memory=pin_memory)
    for name, member in members.items():
        setattr(torch.Tensor, name, member)


def _over_gloo(real: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(real)

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        options = signature.bind(*args, **kwargs).arguments
        options.update(backend="gloo", pg_options=None, device_id=None)
        return real(**options)

    return call


def _with_unequal_sizes(real: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL gathers tensors of several sizes, as experts with TP need, and gloo does not."""

    @functools.wraps(real)
    def call(tensor_list: list[Any], tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if async_op or len({each.shape for each in tensor_list}) < 2:
            return real(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for rank, each in enumerate(tensor_list):
            dist.broadcast(each, group=group, group_src=rank)
        return None

    return call


def _with_sizes_as_lists(real: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron converts the sizes only while it copies them from a real device."""

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if isinstance(kwargs.get(name), torch.Tensor):
                kwargs[name] = kwargs[name].tolist()
        return real(*args, **kwargs)

    return call
