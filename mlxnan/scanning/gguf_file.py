"""The tensors of a GGUF file.

`mx.load` holds every tensor at once, casts most types to float16, which makes Inf of large values,
and in MLX 0.31 crashes on a truncated file.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlxnan.scanning import tensors
from mlxnan.scanning.tensors import Decode, Encoding, Skipped, Tensor, Unreadable, Values

_STRING, _ARRAY = 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_USUAL_ALIGNMENT = 32


class _Header:
    """Reads the fields of a header in turn, and never past the end of the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, os.fstat(file.fileno()).st_size

    def take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise Unreadable("truncated in its header")
        return self._file.read(count)

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def string(self) -> bytes:
        return self.take(self.integer(8))

    def value(self, kind: int) -> bytes:
        """The bytes of a number. Other values are only passed over."""
        if kind in _SCALAR_BYTES:
            return self.take(_SCALAR_BYTES[kind])
        if kind == _STRING:
            self.string()
        elif kind == _ARRAY:
            item_kind, count = self.integer(4), self.integer(8)
            for _ in range(count):
                self.value(item_kind)
        else:
            raise Unreadable(f"its header has a value of the unknown type {kind}")
        return b""

    def entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, row-major shape, type and offset."""
        name = self.string().decode(errors="backslashreplace")
        innermost_first = [self.integer(8) for _ in range(self.integer(4))]
        return name, tuple(reversed(innermost_first)), self.integer(4), self.integer(8)


def contents(path: Path) -> list[Tensor | Skipped]:
    """List a file's tensors, from its header. Raises `Unreadable`."""
    with path.open("rb") as file:
        header = _Header(file)
        if header.take(4) != b"GGUF":
            raise Unreadable("not a GGUF file")
        if header.integer(4) not in (2, 3):
            raise Unreadable("not little-endian GGUF of version 2 or 3")
        count, keys = header.integer(8), header.integer(8)
        metadata = {header.string(): header.value(header.integer(4)) for _ in range(keys)}
        entries = [header.entry() for _ in range(count)]
        end = file.tell()
    alignment = int.from_bytes(metadata.get(b"general.alignment", b""), "little")
    start = end + -end % (alignment or _USUAL_ALIGNMENT)
    return [_tensor(path, name, shape, kind, start + at) for name, shape, kind, at in entries]


def _tensor(path: Path, name: str, shape: tuple[int, ...], kind: int, at: int) -> Tensor | Skipped:
    how = DECODED.get(kind) or SCALES_ONLY.get(kind)
    if how is None:
        tensors.require_bytes(path, at, f"the data before {name}")
        return Skipped(name, f"unknown GGUF type {kind}")
    if (shape[-1] if shape else 1) % how.block:
        raise Unreadable(f"{name} has the shape {list(shape)}, which {how.name} cannot store")
    tensor = tensors.stored_at(path, at, name, shape, how)
    if kind in DECODED:
        return tensor
    return replace(
        tensor,
        dtype=f"{how.name} scales",
        shape=(*shape[:-1], shape[-1] // how.block),
        read=lambda length: tensor.read(length * how.block),
        caveat="only the scale of each block was checked",
    )


# Each decoder below takes blocks as rows of bytes, and gives their values.

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)


def _half(blocks: Values, at: int) -> Values:
    """Return a column with the float16 that each block has at a byte offset."""
    return blocks[:, at : at + 2].copy().view("<f2").astype(np.float32)


def _unpack(data: Values, bits: int, span: int) -> Values:
    """Of each `span` bytes, the lowest `bits` of every byte come first, then the next lowest."""
    spans = data.reshape(len(data), -1, span)
    fields = [spans >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(data), -1).view(np.int8)


def _spread(scales: Values) -> Values:
    """Repeat the scales of a block's groups, once for each of its 256 values."""
    return scales.repeat(256 // scales.shape[1], axis=1)


def _five_bits(data: Values) -> Any:
    return _unpack(data[:, :4], 1, 1) << 4 | _unpack(data[:, 4:], 4, 16)


def _q2_k(b: Values) -> Any:
    scales, minima = _half(b, 80) * (b[:, :16] & 15), _half(b, 82) * (b[:, :16] >> 4)
    return _spread(scales) * _unpack(b[:, 16:80], 2, 32) - _spread(minima)


def _q3_k(b: Values) -> Any:
    scales = (_unpack(b[:, 104:108], 2, 4) << 4 | _unpack(b[:, 96:104], 4, 8)) - 32
    levels = (_unpack(b[:, :32], 1, 32) << 2 | _unpack(b[:, 32:96], 2, 32)) - 4
    return _spread(_half(b, 108) * scales) * levels


def _scaled_k(b: Values, levels: Values) -> Any:
    """Q4_K and Q5_K pack eight scales and eight minima, of six bits each, into bytes 4 to 15."""
    first, second, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = _half(b, 0) * np.hstack([first & 63, first >> 6 << 4 | rest & 15])
    minima = _half(b, 2) * np.hstack([second & 63, second >> 6 << 4 | rest >> 4])
    return _spread(scales) * levels - _spread(minima)


def _q4_k(b: Values) -> Any:
    return _scaled_k(b, _unpack(b[:, 16:], 4, 32))


def _q5_k(b: Values) -> Any:
    return _scaled_k(b, _unpack(b[:, 16:48], 1, 32) << 4 | _unpack(b[:, 48:], 4, 32))


def _q6_k(b: Values) -> Any:
    levels = (_unpack(b[:, 128:192], 2, 32) << 4 | _unpack(b[:, :128], 4, 64)) - 32
    return _spread(_half(b, 208) * b.view(np.int8)[:, 192:208]) * levels


def _iq4_xs(b: Values) -> Any:
    scales = (_unpack(b[:, 2:4], 2, 1) << 4 | _unpack(b[:, 4:8], 4, 1)) - 32
    return _spread(_half(b, 0) * scales) * _IQ4.take(_unpack(b[:, 8:], 4, 16))


def _mxfp4(b: Values) -> Any:
    levels = tensors.E2M1.take(_unpack(b[:, 1:], 4, 16))
    return tensors.E8M0.take(b[:, :1]) * levels


def _nvfp4(b: Values) -> Any:
    levels = tensors.E2M1.take(_unpack(b[:, 4:], 4, 8))
    return tensors.UE4M3.take(b[:, :4]).repeat(16, axis=1) * levels


def _leading_scale(b: Values) -> Values:
    return _half(b, 0)


def _trailing_scale(b: Values) -> Values:
    return _half(b, b.shape[1] - 2)


def _iq1_m_scale(b: Values) -> Values:
    """Its float16 is spread over the top halves of four bytes."""
    return _half(b[:, [49, 53]] >> 4 | b[:, [51, 55]] & 0xF0, 0)


def _blocks(name: str, values: int, nbytes: int, decode: Decode) -> Encoding:
    return Encoding(name, np.dtype((np.uint8, nbytes)), decode, values)


DECODED = {
    0: Encoding("float32", "<f4"),
    1: Encoding("float16", "<f2"),
    2: _blocks("Q4_0", 32, 18, lambda b: _half(b, 0) * (_unpack(b[:, 2:], 4, 16) - 8)),
    3: _blocks("Q4_1", 32, 20, lambda b: _half(b, 0) * _unpack(b[:, 4:], 4, 16) + _half(b, 2)),
    6: _blocks("Q5_0", 32, 22, lambda b: _half(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    7: _blocks("Q5_1", 32, 24, lambda b: _half(b, 0) * _five_bits(b[:, 4:]) + _half(b, 2)),
    8: _blocks("Q8_0", 32, 34, lambda b: _half(b, 0) * b.view(np.int8)[:, 2:]),
    10: _blocks("Q2_K", 256, 84, _q2_k),
    11: _blocks("Q3_K", 256, 110, _q3_k),
    12: _blocks("Q4_K", 256, 144, _q4_k),
    13: _blocks("Q5_K", 256, 176, _q5_k),
    14: _blocks("Q6_K", 256, 210, _q6_k),
    20: _blocks("IQ4_NL", 32, 18, lambda b: _half(b, 0) * _IQ4.take(_unpack(b[:, 2:], 4, 16))),
    23: _blocks("IQ4_XS", 256, 136, _iq4_xs),
    24: Encoding("int8", "i1"),
    25: Encoding("int16", "<i2"),
    26: Encoding("int32", "<i4"),
    27: Encoding("int64", "<i8"),
    28: Encoding("float64", "<f8"),
    30: Encoding("bfloat16", "<u2", tensors.bfloat16),
    39: _blocks("MXFP4", 32, 17, _mxfp4),
    40: _blocks("NVFP4", 64, 36, _nvfp4),
}

# These give one scale for each block. It is the block's only float, so any NaN or Inf is there.
SCALES_ONLY = {
    16: _blocks("IQ2_XXS", 256, 66, _leading_scale),
    17: _blocks("IQ2_XS", 256, 74, _leading_scale),
    18: _blocks("IQ3_XXS", 256, 98, _leading_scale),
    19: _blocks("IQ1_S", 256, 50, _leading_scale),
    21: _blocks("IQ3_S", 256, 110, _leading_scale),
    22: _blocks("IQ2_S", 256, 82, _leading_scale),
    29: _blocks("IQ1_M", 256, 56, _iq1_m_scale),
    34: _blocks("TQ1_0", 256, 54, _trailing_scale),
    35: _blocks("TQ2_0", 256, 66, _trailing_scale),
}
