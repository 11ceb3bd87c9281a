"""How devices differ: only the CPU has float64, and a GPU may take subnormal numbers for 0.

`mx.stream` changes the default device of every thread, so an op is given `stream=` where it can be.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx

from mlxnan.graph.nodes import Graph
from mlxnan.graph.walk import walk

SMALLEST_NORMAL = 2.0**-126  # of float32 and bfloat16


def evaluate(arrays: Sequence[mx.array]) -> None:
    """Evaluate arrays of any dtypes. One `mx.eval` joins them on one stream, maybe the GPU's."""
    mx.eval([array for array in arrays if array.dtype != mx.float64])
    mx.eval([array for array in arrays if array.dtype == mx.float64])


def smallest_normal(dtype: mx.Dtype) -> float:
    """Return the size under which a float loses digits, or on a GPU all of them."""
    return 2.0**-14 if dtype == mx.float16 else SMALLEST_NORMAL


def flushes(device: mx.Device, dtype: mx.Dtype) -> bool:
    """Return whether arithmetic on `device` takes values under `SMALLEST_NORMAL` for 0."""
    if device == mx.Device(mx.cpu) or dtype not in (mx.float32, mx.bfloat16):
        return False
    return not mx.multiply(mx.array(SMALLEST_NORMAL / 4, dtype), 8, stream=device).item()


def made_default(device: mx.Device) -> AbstractContextManager[Any]:
    """Make `device` the default for a block, and touch nothing if it is that already."""
    return nullcontext() if device == mx.default_device() else mx.stream(device)


def device_for(graph: Graph | None) -> AbstractContextManager[Any]:
    """Make the CPU the default device for a block, if `graph` holds float64.

    A custom function takes no stream, so there is no other way to tap such a graph.
    """
    if graph is None:
        return nullcontext()
    variables = [*graph.inputs, *(var for node in walk(graph.nodes) for var in node.outputs)]
    has_float64 = any(var.dtype == mx.float64 for var in variables)
    return made_default(mx.Device(mx.cpu)) if has_float64 else nullcontext()


DEVICES: dict[str, mx.Device] = {"cpu": mx.Device(mx.cpu), "gpu": mx.Device(mx.gpu)}


def is_device(value: Any) -> bool:
    """Return whether a value is something that a `stream=` argument takes."""
    is_stream = type(value).__module__ == mx.__name__ and hasattr(value, "device")
    return isinstance(value, (mx.Device, mx.DeviceType)) or (
        is_stream and not isinstance(value, mx.array)
    )


def device_name(value: Any) -> str:
    """Return "cpu" or "gpu" for a device, a device type or a stream."""
    device = getattr(value, "device", value)
    return "gpu" if getattr(device, "type", device) == mx.gpu else "cpu"


def device_named(name: str) -> mx.Device:
    """Reverse `device_name`."""
    return DEVICES[name]
