"""The floats that numpy lacks, decoded to float32.

These are tables, not `mx.from_fp8`, because MLX 0.31 decodes the NaN of float8 as 480.
"""

from collections.abc import Sequence

import numpy as np

from mlxnan.scanning.tensors import Values


def _table(exponent_bits: int, mantissa_bits: int, bias: int, nan: Sequence[int] = ()) -> Values:
    codes = np.arange(1 << exponent_bits + mantissa_bits)
    exponent, mantissa = np.divmod(codes, 1 << mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    positive = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    table = np.concatenate([positive, -positive]).astype(np.float32)
    table[list(nan)] = np.nan
    return table


E2M1 = _table(2, 1, bias=1)
E4M3 = _table(4, 3, bias=7, nan=[0x7F, 0xFF])
E4M3_FNUZ = _table(4, 3, bias=8, nan=[0x80])
E5M2_FNUZ = _table(5, 2, bias=16, nan=[0x80])
E5M2 = (np.arange(256, dtype=np.uint16) << 8).view(np.float16)  # the top byte of a float16
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
UE4M3 = np.abs(_table(4, 3, bias=7))
UE4M3[0x7F] = 0  # as ggml reads it
_E2M1_PAIRS = E2M1[np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1)]


def bfloat16(bits: Values) -> Values:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def float4_pairs(codes: Values) -> Values:
    """Two values from each byte, the low half first."""
    return _E2M1_PAIRS.take(codes, axis=0)
