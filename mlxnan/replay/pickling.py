"""Pickles graphs for our own child processes. Nothing pickled is ever stored or read from users."""

import functools
import io
import pickle
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan.checks import dtypes
from mlxnan.graph import devices, strides
from mlxnan.graph.construct import blank
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Input, Node, Site, Trace
from mlxnan.replay import opaque
from mlxnan.replay.symptom import FailureTest

# Some versions of MLX refuse to pickle the first, and bring the second back as float32.
_AS_BITS = {mx.bfloat16: mx.uint16, mx.float64: mx.uint64}


def dumps(value: Any) -> bytes:
    """Return a pickle of any value that may hold graphs, arrays, dtypes or devices."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Leaves out what ties a graph to the user's process: modules, provenance and functions."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._tests: list[FailureTest] = []
        self._imported = functools.cache(opaque.Imported)  # so that equal calls are sent once

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FailureTest):
            self._tests.append(value)
        if isinstance(value, mx.array):
            if (strided := strides.layout(value)) is not None:
                return _strided, tuple(strided)
            if (bits := _AS_BITS.get(value.dtype)) is not None:
                return _viewed, (value.view(bits, stream=mx.cpu), value.dtype)
        if isinstance(value, mx.Dtype):
            return dtypes.dtype_named, (dtypes.dtype_name(value),)
        if devices.is_device(value):
            return devices.device_named, (devices.device_name(value),)
        if isinstance(value, Site):
            return Site, (value.stack,)  # by which an edit finds its line
        if isinstance(value, Input):
            return Input, (value.array, value.source)
        if isinstance(value, Trace) and (value.again or value.sources):
            return replace(value, again=None, sources={}).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, Node) and value.late_trace:
            return replace(value, late_trace=None).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, Node) and value.op == "opaque":
            options = value.options | {"function": self._stand_in(value)}
            return replace(value, options=options).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented

    def _stand_in(self, node: Node) -> Function:
        """Return the exported call, or else what it gave in an eager replay."""
        if isinstance(node.options["function"], opaque.Recorded):
            return node.options["function"]
        if (exported := opaque.export(node)) is not None:
            return self._imported(exported)
        for test in reversed(self._tests):
            if runs := opaque.runs_in(test.graph).get(node):
                return opaque.Recorded(runs)
        # It is in an earlier trace, whose kernels do not depend on its data.
        return opaque.Recorded([([], [blank(v.shape or (), v.dtype) for v in node.outputs])])


def _viewed(bits: mx.array, dtype: mx.Dtype) -> mx.array:
    array = bits.view(dtype, stream=mx.cpu)
    mx.eval(array)
    return array


def _strided(*arguments: Any) -> mx.array:
    array = mx.as_strided(*arguments, stream=mx.cpu)
    mx.eval(array)
    return array
