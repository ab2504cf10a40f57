"""A tensor's memory as a buffer. `Tensor.numpy()` would forbid resizing its storage for good."""

import ctypes

import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """For a contiguous tensor on the host, which the caller keeps alive while it uses the view."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    if not (tensor.is_cpu and tensor.is_contiguous() and end <= tensor.untyped_storage().nbytes()):
        raise ValueError("the tensor is not in one piece of host memory")
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
