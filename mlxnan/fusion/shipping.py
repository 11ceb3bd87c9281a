"""Pickles graphs for our own child processes. Nothing pickled is ever stored or read from users."""

import io
import pickle
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan.checks.formats import dtype_name
from mlxnan.graph import strides
from mlxnan.graph.nodes import Input, Node, Site, Trace


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Leaves out what ties a graph to the user's process: sites, marks and Python functions."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, mx.array):
            strided = strides.layout(value)
            return NotImplemented if strided is None else (_strided, tuple(strided))
        if isinstance(value, mx.Dtype):
            return _dtype, (dtype_name(value),)
        if isinstance(value, (mx.Stream, mx.Device, mx.DeviceType)):
            device = getattr(value, "device", value)
            return _device, (getattr(device, "type", device) == mx.gpu,)
        if isinstance(value, Site):
            return Site, ()
        if isinstance(value, Input):
            return Input, (value.array, value.source)
        if isinstance(value, Trace) and (value.again or value.sources):
            return replace(value, again=None, sources={}).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, Node) and value.late_trace:
            return replace(value, late_trace=None).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _strided(*arguments: Any) -> mx.array:
    array = mx.as_strided(*arguments)
    mx.eval(array)
    return array


def _dtype(name: str) -> mx.Dtype:
    return getattr(mx, "bool_" if name == "bool" else name)


def _device(gpu: bool) -> mx.Device:
    return mx.Device(mx.gpu if gpu else mx.cpu)
