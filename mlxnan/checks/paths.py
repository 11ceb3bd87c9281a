"""The checks as callers see them: each evaluates its input and hands it to the path in use."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import cpu, metal, plain
from mlxnan.checks.dtypes import dtype_name
from mlxnan.checks.selfcheck import KERNELS, Kernel, SelfCheck, compare, path_name
from mlxnan.checks.summary import Statistics
from mlxnan.failures import warn

# The CPU reads up to this many values in about the time that a GPU takes to launch a kernel and
# answer. A run from a file is no longer than this.
SMALL = 1 << 18

# The path for a Metal GPU, which is `cpu` once the kernels have failed.
_metal_path: ModuleType = metal
# Each kernel is a library to build, so it has its self-check only when it is first needed.
_unchecked: set[Kernel] = set(KERNELS)


def nonfinite(arrays: Sequence[mx.array]) -> list[bool]:
    """For each array, whether it holds a NaN or an Inf."""
    _evaluate(arrays)
    flags: list[bool] = _run("nonfinite", arrays, arrays)
    return flags


def statistics(array: mx.array) -> Statistics:
    """Counts of NaN and Inf, the first of them, and the range of the finite values."""
    mx.eval(array)
    found: Statistics = _run("statistics", [array], array)
    return found


def first_out_of_range(indices: mx.array, bound: int) -> tuple[int, ...] | None:
    """The position of the first of `indices` that is not in `-bound <= i < bound`, if any."""
    if not mx.issubdtype(indices.dtype, mx.integer):
        raise TypeError(f"indices must be integers, but got {dtype_name(indices.dtype)}")
    if bound < 0:
        raise ValueError(f"bound must be at least 0, but got {bound}")
    if not indices.size:
        return None
    if not bound:
        return tuple(0 for _ in indices.shape)
    # Limits that fit the dtype let every path compare without a cast that could wrap.
    fits = np.iinfo(dtype_name(indices.dtype))
    low, high = max(-bound, fits.min), min(bound - 1, fits.max)
    mx.eval(indices)
    position: tuple[int, ...] | None = _run("first_outside", [indices], indices, low, high)
    return position


def scan_path() -> str:
    """The path in use for large arrays on the default device: "metal", "cpu" or "plain"."""
    return path_name(_path())


def self_check() -> SelfCheck:
    """Test the default device's own path afresh. On Metal that is the kernels, in use or not."""
    path = _device_path()
    return compare(path, cpu if path is plain else plain, KERNELS)


def _evaluate(arrays: Sequence[mx.array]) -> None:
    if mx.is_available(mx.gpu):
        # An evaluation that begins on the GPU refuses float64 among its results, even evaluated.
        mx.eval([array for array in arrays if array.dtype == mx.float64])
        arrays = [array for array in arrays if array.dtype != mx.float64]
    mx.eval(*arrays)


def _device_path() -> ModuleType:
    if mx.default_device().type == mx.cpu:
        return cpu
    return metal if mx.metal.is_available() else plain


def _path() -> ModuleType:
    path = _device_path()
    return _metal_path if path is metal else path


def _run(check: str, arrays: Sequence[mx.array], *arguments: Any) -> Any:
    """Call the function named `check` of the path that suits `arrays`."""
    path = _path()
    if path is not cpu and sum(array.size for array in arrays) <= SMALL:
        path = cpu
    if path is not metal:
        return getattr(path, check)(*arguments)
    # The inputs are already evaluated, so an error here is not the program's own.
    try:
        problems = _check_new_kernels(check, arrays)
        if not problems:
            return getattr(metal, check)(*arguments)
        _give_up_kernels(f"failed their self-check ({problems[0]})")
    except Exception as error:
        _give_up_kernels(f"raised {type(error).__name__} ({error})")
    return getattr(cpu, check)(*arguments)


def _check_new_kernels(check: str, arrays: Sequence[mx.array]) -> tuple[str, ...]:
    """The problems of the kernels that `check` needs for `arrays` and has not used before."""
    new = _unchecked & {(check, metal.kernel_dtype(array.dtype)) for array in arrays}
    problems = compare(metal, plain, new).problems if new else ()
    if not problems:
        _unchecked.difference_update(new)
    return problems


def _give_up_kernels(reason: str) -> None:
    global _metal_path
    # A Mac's CPU reads GPU arrays in place, and does not depend on whatever just went wrong.
    _metal_path = cpu
    warn(f"the Metal kernels {reason}. Arrays are checked on the CPU instead.")
