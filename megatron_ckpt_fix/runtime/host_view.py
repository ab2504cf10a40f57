"""A host tensor's memory as a numpy array.

`Tensor.numpy()`, and whatever calls it, forbids resizing the storage for good. But frameworks such
as verl free their weights by resizing it.
"""

import functools
from types import SimpleNamespace
from typing import Any

import numpy
import torch


def host_view(tensor: torch.Tensor) -> Any:
    """Copies nothing, so drop it before the storage is resized. numpy must have the dtype."""
    dtype = _in_numpy(tensor.dtype)
    if not tensor.numel():
        return numpy.empty(tuple(tensor.shape), dtype)
    if not (tensor.is_cpu and tensor.untyped_storage().nbytes()):
        raise ValueError("the tensor has no memory on the host")
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": dtype.str,
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=tensor))


@functools.cache
def _in_numpy(dtype: torch.dtype) -> Any:
    return numpy.dtype(str(dtype).removeprefix("torch."))
