"""Dtypes and devices by name, for where MLX's own objects cannot go."""

from typing import Any

import mlx.core as mx

from mlxnan.checks.formats import dtype_name

DTYPES: dict[str, mx.Dtype] = {
    dtype_name(value): value for value in vars(mx).values() if isinstance(value, mx.Dtype)
}
DEVICES: dict[str, mx.Device] = {"cpu": mx.Device(mx.cpu), "gpu": mx.Device(mx.gpu)}


def is_device(value: Any) -> bool:
    """Is it something that a `stream=` argument takes?"""
    is_stream = type(value).__module__ == mx.__name__ and hasattr(value, "device")
    return isinstance(value, (mx.Device, mx.DeviceType)) or (
        is_stream and not isinstance(value, mx.array)
    )


def device_name(value: Any) -> str:
    device = getattr(value, "device", value)
    return "gpu" if getattr(device, "type", device) == mx.gpu else "cpu"


def dtype_named(name: str) -> mx.Dtype:
    return DTYPES[name]


def device_named(name: str) -> mx.Device:
    return DEVICES[name]
