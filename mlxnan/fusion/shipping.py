"""Pickles graphs for our own child processes. Nothing pickled is ever stored or read from users."""

import io
import pickle
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan.checks.formats import dtype_name
from mlxnan.graph import spelling, strides
from mlxnan.graph.nodes import Input, Node, Site, Trace

# Some versions of MLX refuse to pickle the first, and bring the second back as float32.
_AS_BITS = {mx.bfloat16: mx.uint16, mx.float64: mx.uint64}


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Leaves out what ties a graph to the user's process: sites, marks and Python functions."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, mx.array):
            if (strided := strides.layout(value)) is not None:
                return _strided, tuple(strided)
            if (bits := _AS_BITS.get(value.dtype)) is not None:
                return _viewed, (value.view(bits, stream=mx.cpu), value.dtype)
        if isinstance(value, mx.Dtype):
            return spelling.dtype_named, (dtype_name(value),)
        if spelling.is_device(value):
            return spelling.device_named, (spelling.device_name(value),)
        if isinstance(value, Site):
            return Site, ()
        if isinstance(value, Input):
            return Input, (value.array, value.source)
        if isinstance(value, Trace) and (value.again or value.sources):
            return replace(value, again=None, sources={}).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, Node) and value.late_trace:
            return replace(value, late_trace=None).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _viewed(bits: mx.array, dtype: mx.Dtype) -> mx.array:
    array = bits.view(dtype, stream=mx.cpu)
    mx.eval(array)
    return array


def _strided(*arguments: Any) -> mx.array:
    array = mx.as_strided(*arguments)
    mx.eval(array)
    return array
