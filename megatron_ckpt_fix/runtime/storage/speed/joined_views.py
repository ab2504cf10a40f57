"""Joins the parts of a gated weight without a copy, where they lie side by side already."""

from typing import Any

import torch


def as_one_view(parts: Any) -> torch.Tensor | None:
    """What `torch.cat` would give, in the parts' own memory. None if that cannot be."""
    if not (isinstance(parts, list | tuple) and len(parts) > 1 and all(map(_is_plain, parts))):
        return None
    first: torch.Tensor = parts[0]
    end = first.storage_offset()
    for part in parts:
        if _kind(part) != _kind(first) or part.storage_offset() != end:
            return None
        end += part.numel()
    rows = sum(len(part) for part in parts)
    flat = first.detach().as_strided((end - first.storage_offset(),), (1,))
    return flat.view(rows, *first.shape[1:])


def _is_plain(part: Any) -> bool:
    return (
        type(part) is torch.Tensor
        and part.layout is torch.strided
        and not (part.is_quantized or part.is_nested or part.is_conj() or part.is_neg())
        and part.ndim > 0
        and part.numel() > 0
        and part.is_contiguous()
    )


def _kind(part: torch.Tensor) -> tuple[Any, ...]:
    return part.untyped_storage()._cdata, part.dtype, part.shape[1:]
