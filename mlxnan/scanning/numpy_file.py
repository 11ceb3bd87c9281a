"""The tensors of npy and npz files. numpy reads the headers, and nothing is unpickled."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from mlxnan.scanning import tensors
from mlxnan.scanning.tensors import Encoding, Skipped, Tensor, Unreadable, Values, runs_of

Opener = Callable[[], IO[bytes]]

_BFLOAT16 = np.dtype("V2")  # as MLX saves it


def npy_contents(path: Path) -> list[Tensor | Skipped]:
    """List the array of an npy file, or the fields of its records."""
    return list(_array(path.stem, lambda: path.open("rb"), os.path.getsize(path)))


def npz_contents(archive: ZipFile) -> list[Tensor | Skipped]:
    """List the arrays of an npz archive."""
    found: list[Tensor | Skipped] = []
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            name = member.filename.removesuffix(".npy")
            found += _array(name, partial(archive.open, member), member.file_size)
        elif not member.is_dir():
            found.append(Skipped(member.filename, "not an npy array"))
    return found


def _array(name: str, opener: Opener, file_size: int) -> Iterator[Tensor | Skipped]:
    with opener() as stream:
        shape, _, dtype = _header(stream)
        spare = file_size - stream.tell() - math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        yield Skipped(name, "holds Python objects, and mlxnan never unpickles")
        return
    if spare < 0:
        raise Unreadable(f"truncated: {name} lacks its last {-spare:,} bytes")
    yield from _fields(name, opener, shape, dtype, ())
    if spare:  # as when `numpy.save` is called twice on an open file
        yield Skipped(name, f"{spare:,} more bytes follow the array")


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        major, _ = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except (SyntaxError, TokenError, TypeError, ValueError) as error:
        raise Unreadable(f"its npy header is truncated or damaged ({error})") from error
    if min(shape, default=0) < 0:
        raise Unreadable(f"its npy header is damaged (the shape is {shape})")
    return shape, fortran_order, dtype


def _fields(
    name: str, opener: Opener, shape: tuple[int, ...], dtype: np.dtype[Any], keys: tuple[int, ...]
) -> Iterator[Tensor | Skipped]:
    """The array itself, or one tensor for each field of its records."""
    if dtype.names:
        for key, field in enumerate(dtype.names):
            inner = dtype[field]
            yield from _fields(
                f"{name}.{field}", opener, shape + inner.shape, inner.base, (*keys, key)
            )
    elif dtype == _BFLOAT16:
        yield Tensor(name, "bfloat16", shape, partial(_bfloat16_runs, opener, keys))
    elif dtype.kind == "V":
        yield Skipped(name, f"raw bytes of an unknown dtype ({dtype.str})")
    else:
        yield Tensor(name, dtype.name, shape, partial(_runs, opener, keys))


def _runs(opener: Opener, keys: tuple[int, ...], length: int) -> Iterator[Values]:
    with opener() as stream:
        shape, fortran_order, dtype = _header(stream)
        if not keys and dtype.itemsize and not (fortran_order and len(shape) > 1):
            yield from Encoding(dtype.name, dtype).runs(stream, math.prod(shape), length)
            return
    # The file's order is not the one wanted, so this tensor is held whole.
    with opener() as stream:
        array = npy.read_array(stream, allow_pickle=False)
    for key in keys:
        array = array[(array.dtype.names or ())[key]]
    yield from runs_of(array, length)


def _bfloat16_runs(opener: Opener, keys: tuple[int, ...], length: int) -> Iterator[Values]:
    return (tensors.bfloat16(run.view("<u2")) for run in _runs(opener, keys, length))
