"""Arrays to check, and their answers from numpy's float tests, independent of every path."""

import math

import mlx.core as mx
import numpy as np

from mlxnan.backend import VERSION
from mlxnan.checks import Statistics

FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SHAPES = [(), (0,), (3, 0), (1,), (7,), (8,), (2, 3), (257,), (5, 1, 9), (70, 61), (3, 50, 90)]


def to_mlx(values, name):
    """`values` as the MLX dtype `name`, bit for bit. For bfloat16, the top half of a float32."""
    if name == "bfloat16":
        return mx.array(np.array(values.view(np.uint32) >> 16, np.uint16)).view(mx.bfloat16)
    return mx.array(values, getattr(mx, "bool_" if name == "bool" else name))


def to_numpy(array):
    data = memoryview(array).tobytes()
    if array.dtype == mx.bfloat16:
        values = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        return values.reshape(array.shape)
    return np.frombuffer(data, str(array.dtype).rpartition(".")[2]).reshape(array.shape)


def first(mask):
    return tuple(np.argwhere(mask)[0].tolist()) if mask.any() else None


def expected_statistics(array):
    values = to_numpy(array)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        finite, nan = np.isfinite(values), np.isnan(values)
        posinf = (np.isposinf(values.real) | np.isposinf(values.imag)) & ~nan
        neginf = (np.isneginf(values.real) | np.isneginf(values.imag)) & ~nan & ~posinf
    good = values[finite]
    good = np.concatenate([good.real, good.imag]) if good.dtype.kind == "c" else good
    ends = (good.min().item(), good.max().item()) if good.size else (None, None)
    return Statistics(values.size, nan.sum(), posinf.sum(), neginf.sum(), first(~finite), *ends)


def random_array(rng, name):
    """An array of any shape and layout. If it is of floats, none, a few or all are not finite."""
    shape = SHAPES[rng.integers(len(SHAPES))]
    size = math.prod(shape)
    if name == "complex64":
        values = _random_floats(rng, "float32", 2 * size).view(np.complex64)
    elif name in FLOATS:
        values = _random_floats(rng, "float32" if name == "bfloat16" else name, size)
    elif name == "bool":
        values = rng.random(size) < 0.5
    else:
        values = _random_integers(rng, name, size)
    with mx.stream(mx.cpu):  # a GPU refuses even to slice float64
        return _random_layout(rng, to_mlx(values.reshape(shape), name))


def _random_floats(rng, name, size):
    info = np.finfo(name)
    values = (rng.standard_normal(size) * 100).astype(name)
    edges = [0.0, -0.0, info.max, info.min, info.smallest_subnormal, -info.tiny]
    _scatter(rng, values, edges)
    values = [values, np.abs(values), -np.abs(values)][rng.integers(3)]
    _scatter(rng, values, rng.choice([np.nan, -np.nan, np.inf, -np.inf], 2))
    return values


def _random_integers(rng, name, size):
    info = np.iinfo(name)
    values = rng.integers(max(info.min, -100), 100, size, name)
    _scatter(rng, values, [info.min, info.max, 100, max(info.min, -101)])
    return values


def _scatter(rng, values, choices):
    count = min(values.size, rng.choice([0, 0, 0, 1, 1, 5, values.size]))
    where = rng.choice(values.size, count, replace=False)
    values[where] = rng.choice(np.array(choices, values.dtype), count)


def _random_layout(rng, array):
    layouts = [lambda a: a, lambda a: a.T, lambda a: mx.broadcast_to(a, (2, *a.shape))]
    if array.ndim and array.size:
        layouts += [
            lambda a: a[::-1],
            lambda a: a[..., ::-2],
            lambda a: a[..., ::3],
            lambda a: a[a.shape[0] // 2 :],
            lambda a: mx.broadcast_to(a[..., None], (*a.shape, 2)),
        ]
    for choice in rng.integers(len(layouts), size=rng.integers(3)):
        array = layouts[choice](array)
        if VERSION < (0, 30) and min(memoryview(array).strides, default=0) < 0:
            array = mx.contiguous(array)  # these slice a reversed view wrongly, into stray memory
    return array
