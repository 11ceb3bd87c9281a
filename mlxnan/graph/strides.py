"""An array's layout in memory, which decides which variant of a kernel MLX runs."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import to_numpy


class Strided(NamedTuple):
    """The arguments of `mx.as_strided`."""

    data: mx.array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def layout(array: mx.array) -> Strided | None:
    """Return how to make the array again with its strides, or None if it is contiguous."""
    mx.eval(array)
    with memoryview(array) as view:
        if view.c_contiguous or view.strides is None:
            return None
        strides = tuple(stride // array.itemsize for stride in view.strides)
    spans = [stride * (size - 1) for stride, size in zip(strides, array.shape, strict=True)]
    offset = -sum(span for span in spans if span < 0)
    values = to_numpy(array)
    flat = np.zeros(sum(map(abs, spans)) + 1, values.dtype)
    in_bytes = [stride * flat.itemsize for stride in strides]
    np.lib.stride_tricks.as_strided(flat[offset:], array.shape, in_bytes)[...] = values
    return Strided(mx.array(flat, array.dtype), tuple(array.shape), strides, offset)
