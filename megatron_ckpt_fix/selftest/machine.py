"""Readies a process for the job: the device, the Adam class, and Megatron imported."""

import functools
import importlib

import torch

from . import fused_adam
from .scenarios import Adam


@functools.cache
def prepare(adam: Adam, on_gpu: bool) -> str:
    """Returns a description of the Adam in use."""
    importlib.import_module("psutil")  # Without it, the checkpoint writer of older releases hangs.
    torch.use_deterministic_algorithms(True)
    if adam == "torch":
        importlib.import_module(f"{__package__}.plain_job")
        return "torch's AdamW"
    if on_gpu:
        torch.compiler.set_stance("force_eager")  # Autotuning may choose other kernels each run.
    else:
        from . import cpu_device

        cpu_device.install()

    if adam == "native":
        fused_adam.hide_installed()
        description = "torch's AdamW"
    else:
        description = (on_gpu and fused_adam.use_installed()) or fused_adam.use_without_kernels()

    from megatron.core import utils
    from megatron.core.transformer.moe import moe_utils
    from packaging.version import Version

    if utils.get_te_version() is None:  # Older releases would compare None with a version.
        utils._te_version = Version("0.0.0")
    vars(moe_utils).setdefault("te_general_gemm", None)  # Some releases forget this fallback.
    fused_adam.tell_optimizer_the_version()
    importlib.import_module(f"{__package__}.saving")
    return description
