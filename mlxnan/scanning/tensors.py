"""Tensors in files, which are read in runs to bound memory, and the floats that numpy lacks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Values in a run: a multiple of every block and group size, and small enough for the CPU's cache.
RUN = 1 << 18

Values = NDArray[Any]
Decode = Callable[[Values], Any]  # gives an array, but numpy types its operators as Any


class Unreadable(Exception):
    """A file is truncated, damaged or of an unknown kind."""


@dataclass(frozen=True)
class Tensor:
    """A tensor whose values have yet to be read."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    # Gives the values in row-major order, in flat runs of the given length.
    read: Callable[[int], Iterator[Values]]
    # Why the values read show every NaN and Inf, but not the range that a model would see.
    caveat: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Skipped:
    """Something in a file that was not read, and might hold anything."""

    name: str
    reason: str


@dataclass(frozen=True)
class Encoding:
    """How a format stores values: `block` of them in each item of the dtype `stored`."""

    name: str
    stored: DTypeLike
    decode: Decode = np.asarray
    block: int = 1

    def nbytes(self, count: int) -> int:
        """Return the stored size of `count` values."""
        return count // self.block * np.dtype(self.stored).itemsize

    def runs(self, stream: IO[bytes], count: int, length: int) -> Iterator[Values]:
        """Read `count` values from a stream, and yield them decoded, `length` at a time."""
        for start in range(0, count, length):
            wanted = self.nbytes(min(length, count - start))
            data = stream.read(wanted)
            if len(data) < wanted:
                raise Unreadable("truncated in the middle of a tensor")
            yield self.decode(np.frombuffer(data, self.stored)).reshape(-1)


def stored_at(path: Path, start: int, name: str, shape: tuple[int, ...], how: Encoding) -> Tensor:
    """Describe the tensor at a byte offset of a file, which must be long enough to hold it."""
    count = math.prod(shape)
    require_bytes(path, start + how.nbytes(count), name)

    def read(length: int) -> Iterator[Values]:
        with path.open("rb") as file:
            file.seek(start)
            yield from how.runs(file, count, length)

    return Tensor(name, how.name, shape, read)


def require_bytes(path: Path, end: int, what: str) -> None:
    """Raise `Unreadable` if the file ends before `end`."""
    if end > (size := path.stat().st_size):
        raise Unreadable(f"truncated: {what} ends at byte {end:,}, and the file has {size:,}")


def runs_of(array: Values, length: int) -> Iterator[Values]:
    """Yield an array's values in row-major order, `length` at a time."""
    # Slices of `flat` are copies in row-major order, so a strided array is never copied whole.
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[start : start + length] for start in range(0, array.size, length))


# The floats that numpy lacks are decoded by tables: `mx.from_fp8` gives 480 for NaN in MLX 0.31.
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
    """Decode bfloat16 to float32."""
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def float4_pairs(codes: Values) -> Values:
    """Decode two values from each byte, the low half first."""
    return _E2M1_PAIRS.take(codes, axis=0)
