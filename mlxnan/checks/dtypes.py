"""The names, bit layouts and devices of dtypes."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np


@dataclass(frozen=True, eq=False)
class Format:
    """A float as an integer. Without its sign, a NaN is above `infinity` and a number below."""

    signed: np.dtype[Any]
    unsigned: np.dtype[Any]
    sign: int
    infinity: int
    # A numpy float that starts with the same bits. It is wider for bfloat16, which numpy lacks.
    container: np.dtype[Any]

    def value(self, bits: int) -> float:
        """Return the number that `bits` stands for."""
        width = self.container.itemsize
        aligned = bits << 8 * (width - self.unsigned.itemsize)
        return float(np.array(aligned, f"u{width}").view(self.container))


def _format(width: int, infinity: int, container: str) -> Format:
    sign = 1 << (8 * width - 1)
    return Format(np.dtype(f"i{width}"), np.dtype(f"u{width}"), sign, infinity, np.dtype(container))


NARROW = [mx.float16, mx.bfloat16]

FLOAT32 = _format(4, 0x7F80_0000, "float32")

# A dtype that is missing here cannot hold a NaN or an Inf.
FORMATS: dict[mx.Dtype, Format] = {
    mx.float16: _format(2, 0x7C00, "float16"),
    mx.bfloat16: _format(2, 0x7F80, "float32"),
    mx.float32: FLOAT32,
    mx.float64: _format(8, 0x7FF0 << 48, "float64"),
    mx.complex64: FLOAT32,
}


def dtype_name(dtype: mx.Dtype) -> str:
    """Return the short name, such as "float32"."""
    return str(dtype).rpartition(".")[2]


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
