"""The names, bit layouts and devices of dtypes."""

from typing import Any

import mlx.core as mx
import numpy as np


class Format:
    """A float as an integer. Without its sign, a NaN is above `infinity` and a number below."""

    def __init__(self, width: int, infinity: int, container: str) -> None:
        self.signed, self.unsigned = np.dtype(f"i{width}"), np.dtype(f"u{width}")
        self.sign, self.infinity = 1 << (8 * width - 1), infinity
        # A numpy float that starts with the same bits. It is wider for bfloat16, which numpy lacks.
        self.container = np.dtype(container)

    def value(self, bits: int) -> float:
        """Return the number that `bits` stands for."""
        width = self.container.itemsize
        aligned = bits << 8 * (width - self.unsigned.itemsize)
        return float(np.array(aligned, f"u{width}").view(self.container))


NARROW = [mx.float16, mx.bfloat16]
INTEGERS = {mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64}

FLOAT32 = Format(4, 0x7F80_0000, "float32")

# A dtype that is missing here cannot hold a NaN or an Inf.
FORMATS: dict[mx.Dtype, Format] = {
    mx.float16: Format(2, 0x7C00, "float16"),
    mx.bfloat16: Format(2, 0x7F80, "float32"),
    mx.float32: FLOAT32,
    mx.float64: Format(8, 0x7FF0 << 48, "float64"),
    mx.complex64: FLOAT32,
}


def dtype_name(dtype: mx.Dtype) -> str:
    """Return the short name, such as "float32"."""
    return str(dtype).rpartition(".")[2]


def widened(array: mx.array) -> mx.array:
    """Return a 16-bit float array in float32, and any other as it is."""
    return array.astype(mx.float32) if array.dtype in NARROW else array


def to_numpy(array: mx.array) -> np.ndarray:
    """Copy an array to numpy, with bfloat16 as float32, which holds it exactly."""
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def stream_for(array: mx.array) -> Any:
    """Return the `stream=` argument for an op on `array`."""
    return mx.cpu if array.dtype == mx.float64 else None


DTYPES: dict[str, mx.Dtype] = {
    dtype_name(value): value for value in vars(mx).values() if isinstance(value, mx.Dtype)
}


def dtype_named(name: str) -> mx.Dtype:
    """Reverse `dtype_name`."""
    return DTYPES[name]
