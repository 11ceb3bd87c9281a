"""The leaves of a capture's JSON: checked plain values, the constants of calls, and arrays.

Each check returns its value, or raises ValueError.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlxnan.checks import dtypes
from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import devices, strides
from mlxnan.graph.trees import Hole

T = TypeVar("T")

_NUMPY_DTYPES = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_SINGLETONS = {"array": Hole, "ellipsis": ...}
# Not every version of MLX saves these, so they are stored as pairs of uint32.
_WIDE = (mx.float64, mx.complex64)
_MOST_ELEMENTS = 1 << 36


def typed(value: Any, kind: type[T]) -> T:
    """Check that a value has exactly this type."""
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, and got {type(value).__name__}")
    return value


def optional(value: Any, kind: type[T]) -> T | None:
    """Check that a value is None or has exactly this type."""
    return None if value is None else typed(value, kind)


def several(values: Any, kind: type[T]) -> tuple[T, ...]:
    """Check a list whose items all have this type."""
    return tuple(typed(value, kind) for value in typed(values, list))


def count(value: Any, most: int = (1 << 31) - 1) -> int:
    """Check an integer from 0 to `most`."""
    if not 0 <= typed(value, int) <= most:
        raise ValueError(f"{value} is out of range")
    return int(value)


def finite(value: Any) -> float:
    """Check a number that a finite float can hold."""
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise ValueError("expected a finite number")
    return float(value)


def counts(values: Any) -> tuple[int, ...]:
    """Check a list of counts, such as a shape."""
    return tuple(map(count, typed(values, list)))


def one_of(value: Any, *choices: str) -> Any:
    """Check that a value is one of these strings."""
    if typed(value, str) not in choices:
        raise ValueError(f"{value[:40]!r} is none of {', '.join(choices)}")
    return value


def encode_constant(value: Any, store: Callable[[mx.array], int]) -> Any:
    """Turn an argument into JSON. What JSON lacks is an object whose one key names its kind."""

    def each(items: Any) -> list[Any]:
        return [encode_constant(item, store) for item in items]

    if value is Hole or value is ...:
        return {"array" if value is Hole else "ellipsis": None}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, (tuple, set)):
        return {"tuple": each(value)} if isinstance(value, tuple) else {"set": each(sorted(value))}
    if isinstance(value, dict):
        return {"dict": [each(pair) for pair in value.items()]}
    if isinstance(value, (slice, range)):
        return {type(value).__name__: each((value.start, value.stop, value.step))}
    if isinstance(value, mx.Dtype):
        return {"dtype": dtype_name(value)}
    if devices.is_device(value):
        return {"device": devices.device_name(value)}
    is_python = isinstance(value, (int, float, complex, str)) and not isinstance(value, np.generic)
    return _scalar(value) if value is None or is_python else _numpy(value, store)


def _scalar(value: Any) -> Any:
    if isinstance(value, complex):
        return {"complex": [_scalar(value.real), _scalar(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    return value


def _numpy(value: Any, store: Callable[[mx.array], int]) -> Any:
    """Store a numpy value as bytes, because MLX would round float64."""
    array = np.asarray(value)
    if array.dtype.name not in _NUMPY_DTYPES:
        raise TypeError(f"an op was given a {type(value).__name__}, which cannot be saved")
    data = np.frombuffer(array.astype(array.dtype.name).tobytes(), np.uint8)
    shape = None if isinstance(value, np.generic) else list(array.shape)
    return {"numpy": [array.dtype.name, shape, store(mx.array(data))]}


def decode_constant(value: Any, stored: Callable[[Any], mx.array]) -> Any:
    """Reverse `encode_constant`."""
    if type(value) is list:
        return [decode_constant(item, stored) for item in value]
    if type(value) is not dict:
        return value
    ((kind, content),) = value.items()
    if kind in _SINGLETONS:
        return _SINGLETONS[kind]
    if kind == "numpy":
        dtype, shape, position = content
        flat = np.frombuffer(np.array(stored(position)), one_of(dtype, *_NUMPY_DTYPES))
        return flat[0] if shape is None else flat.reshape(counts(shape))
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](typed(content, str))
    return _FROM_ITEMS[kind](decode_constant(typed(content, list), stored))


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "dtype": dtypes.dtype_named,
    "device": devices.device_named,
}
_FROM_ITEMS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "slice": lambda bounds: slice(*bounds),
    "range": lambda bounds: range(*bounds),
    "complex": lambda parts: complex(*parts),
}


def encode_array(array: mx.array) -> tuple[dict[str, Any], mx.array | None]:
    """Return an array's JSON entry and tensor. The layout is kept, for it picks MLX's kernel."""
    entry: dict[str, Any] = {"dtype": dtype_name(array.dtype), "shape": list(array.shape)}
    if not array.size:
        return entry, None
    if (layout := strides.layout(array)) is not None:
        entry |= {"strides": list(layout.strides), "offset": layout.offset}
        array = layout.data
    if array.dtype in _WIDE:
        array = mx.array(np.array(array).reshape(-1).view(np.uint32))
    return entry, array


def decode_array(entry: Any, tensor: mx.array | None) -> mx.array:
    """Reverse `encode_array`, on the CPU, which alone has float64."""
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
