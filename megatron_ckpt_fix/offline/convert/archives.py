"""The pickle in the archive of a tensor, made without torch."""

import functools
import math

from ..reader.dtypes import DTYPES
from .pickling import Storage, dump, named


@functools.lru_cache(maxsize=1024)
def tensor_pickle(dtype: str, shape: tuple[int, ...]) -> bytes:
    """For an archive whose one storage holds the tensor in row order."""
    count, known = math.prod(shape), DTYPES[dtype]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    layout = 0, shape, strides, False, named("collections", "OrderedDict")()
    if known.storage:
        typed = Storage(None, "0", named("torch", f"{known.storage}Storage"), "cpu", count)
        return dump(named("torch._utils", "_rebuild_tensor_v2")(typed, *layout))[0]
    raw = Storage(None, "0", named("torch.storage", "UntypedStorage"), "cpu", count * known.size)
    return dump(named("torch._utils", "_rebuild_tensor_v3")(raw, *layout, named("torch", dtype)))[0]
