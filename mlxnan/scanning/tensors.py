"""A tensor in a file, which is read in runs so that memory does not grow with its size."""

import math
from collections.abc import Callable, Iterator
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
        return count // self.block * np.dtype(self.stored).itemsize

    def runs(self, stream: IO[bytes], count: int, length: int) -> Iterator[Values]:
        for start in range(0, count, length):
            wanted = self.nbytes(min(length, count - start))
            data = stream.read(wanted)
            if len(data) < wanted:
                raise Unreadable("truncated in the middle of a tensor")
            yield self.decode(np.frombuffer(data, self.stored)).reshape(-1)


def stored_at(path: Path, start: int, name: str, shape: tuple[int, ...], how: Encoding) -> Tensor:
    count = math.prod(shape)
    require_bytes(path, start + how.nbytes(count), name)

    def read(length: int) -> Iterator[Values]:
        with path.open("rb") as file:
            file.seek(start)
            yield from how.runs(file, count, length)

    return Tensor(name, how.name, shape, read)


def require_bytes(path: Path, end: int, what: str) -> None:
    if end > (size := path.stat().st_size):
        raise Unreadable(f"truncated: {what} ends at byte {end:,}, and the file has {size:,}")


def runs_of(array: Values, length: int) -> Iterator[Values]:
    # Slices of `flat` are copies in row-major order, so a strided array is never copied whole.
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[start : start + length] for start in range(0, array.size, length))
