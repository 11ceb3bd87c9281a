"""Arrays of any dtype and layout as tensors that every MLX version's safetensors takes."""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.captures.validate import count, counts, several, typed
from mlxnan.checks import dtypes
from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import strides

# Stored as pairs of uint32.
_WIDE = {mx.float64: np.float64, mx.complex64: np.complex64}
_MOST_ELEMENTS = 1 << 36


def encode(array: mx.array) -> tuple[dict[str, Any], mx.array | None]:
    """Its entry in the JSON, and its tensor. The layout is kept, for it picks MLX's kernel."""
    entry: dict[str, Any] = {"dtype": dtype_name(array.dtype), "shape": list(array.shape)}
    if not array.size:
        return entry, None
    if (layout := strides.layout(array)) is not None:
        entry |= {"strides": list(layout.strides), "offset": layout.offset}
        array = layout.data
    if array.dtype in _WIDE:
        array = mx.array(np.array(array).reshape(-1).view(np.uint32))
    return entry, array


def decode(entry: Any, tensor: mx.array | None) -> mx.array:
    """The reverse of `encode`. It runs on the CPU, which alone has float64."""
    dtype, shape = dtypes.dtype_named(entry["dtype"]), counts(entry["shape"])
    size = count(math.prod(shape), _MOST_ELEMENTS)
    if not size:
        return mx.array(np.empty(shape, np.uint8)).astype(dtype, stream=mx.cpu)
    if tensor is None or tensor.dtype != (mx.uint32 if dtype in _WIDE else dtype):
        raise ValueError("an array is missing, or has the wrong dtype")
    if dtype in _WIDE:
        tensor = tensor.reshape(-1, stream=mx.cpu).view(dtype, stream=mx.cpu)
    if "strides" not in entry:
        return tensor.reshape(shape, stream=mx.cpu)
    steps, offset = several(entry["strides"], int), typed(entry["offset"], int)
    spans = [step * (length - 1) for step, length in zip(steps, shape, strict=True)]
    first, last = (offset + sum(pick(span, 0) for span in spans) for pick in (min, max))
    if first < 0 or last >= tensor.size:
        raise ValueError("an array reaches outside its data")
    return mx.as_strided(tensor, shape, steps, offset, stream=mx.cpu)
