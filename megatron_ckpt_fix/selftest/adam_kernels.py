"""The fused Adam kernels, redone in torch: the same formulas, not the GPU's last-bit rounding."""

from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def multi_tensor_adam(chunk: int, skip: Any, lists: list[list[Tensor]], *settings: Any) -> None:
    """`lists` holds gradients, parameters, both moments and, optionally, fp32 masters."""
    for grad, param, exp_avg, exp_avg_sq, *master in zip(*lists, strict=True):
        weight = _update(master[0] if master else param, grad, exp_avg, exp_avg_sq, *settings)
        for target in (param, *master):
            target.copy_(weight)


@torch.no_grad()
def multi_tensor_adam_param_remainder(
    chunk: int, skip: Any, lists: list[list[Tensor]], *settings: Any
) -> None:
    """The master's bits are the bf16 weight's, shifted up by 16, plus a signed int16."""
    for grad, param, exp_avg, exp_avg_sq, remainder in zip(*lists, strict=True):
        upper = param.detach().view(torch.int16)
        master = ((upper.int() << 16) + remainder.int()).view(torch.float32)
        bits = _update(master, grad, exp_avg, exp_avg_sq, *settings).view(torch.int32)
        upper.copy_((bits + 0x8000) >> 16)
        remainder.copy_(bits - (upper.int() << 16))


def _update(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *settings: Any
) -> Tensor:
    """Advance both moments in place, and return the new weight."""
    lr, beta1, beta2, eps, step, decoupled, bias_correction, decay = settings
    weight, grad = weight.float(), grad.float()
    if not decoupled:
        grad = grad + decay * weight
    mean = beta1 * exp_avg.float() + (1 - beta1) * grad
    square = beta2 * exp_avg_sq.float() + (1 - beta2) * grad * grad
    exp_avg.copy_(mean)
    exp_avg_sq.copy_(square)
    if bias_correction:
        mean, square = mean / (1 - beta1 ** int(step)), square / (1 - beta2 ** int(step))
    direction = mean / (square.sqrt() + eps)
    updated: Tensor = weight - lr * (direction + decay * weight if decoupled else direction)
    return updated
