"""The arguments of a call that are not MLX arrays, as JSON and back."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.captures.validate import counts, one_of, typed
from mlxnan.checks import dtypes
from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import devices
from mlxnan.graph.trees import Hole

_NUMPY_DTYPES = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_SINGLETONS = {"array": Hole, "ellipsis": ...}


def encode(value: Any, store: Callable[[mx.array], int]) -> Any:
    """What JSON lacks is an object whose one key names its kind."""

    def each(items: Any) -> list[Any]:
        return [encode(item, store) for item in items]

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
    if value is None or (
        isinstance(value, (int, float, complex, str)) and not isinstance(value, np.generic)
    ):
        return _scalar(value)
    return _numpy(value, store)


def _scalar(value: Any) -> Any:
    if isinstance(value, complex):
        return {"complex": [_scalar(value.real), _scalar(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    return value


def _numpy(value: Any, store: Callable[[mx.array], int]) -> Any:
    """As bytes, because MLX would round float64."""
    array = np.asarray(value)
    if array.dtype.name not in _NUMPY_DTYPES:
        raise TypeError(f"an op was given a {type(value).__name__}, which cannot be saved")
    data = np.frombuffer(array.astype(array.dtype.name).tobytes(), np.uint8)
    shape = None if isinstance(value, np.generic) else list(array.shape)
    return {"numpy": [array.dtype.name, shape, store(mx.array(data))]}


def decode(value: Any, stored: Callable[[Any], mx.array]) -> Any:
    if type(value) is list:
        return [decode(item, stored) for item in value]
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
    return _FROM_ITEMS[kind](decode(typed(content, list), stored))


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
