"""The checks as callers see them: each evaluates its input and hands it to the path in use."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.failures import tell

from . import cpu, metal, plain
from .formats import dtype_name
from .selfcheck import SelfCheck, compare, path_name
from .summary import Statistics

# The path for a Metal GPU: None until its first use, and `cpu` once the kernels have failed.
_metal_path: ModuleType | None = None


def nonfinite(arrays: Sequence[mx.array]) -> list[bool]:
    """For each array, whether it holds a NaN or an Inf."""
    mx.eval(*arrays)
    flags: list[bool] = _run(lambda path: path.nonfinite(arrays))
    return flags


def statistics(array: mx.array) -> Statistics:
    """Counts of NaN and Inf, the first of them, and the range of the finite values."""
    mx.eval(array)
    found: Statistics = _run(lambda path: path.statistics(array))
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
    position: tuple[int, ...] | None = _run(lambda path: path.first_outside(indices, low, high))
    return position


def scan_path() -> str:
    """The path in use for the default device: "metal", "cpu" or "plain"."""
    return path_name(_path())


def self_check() -> SelfCheck:
    """Test the default device's own path afresh. On Metal that is the kernels, in use or not."""
    path = _device_path()
    return compare(path, cpu if path is plain else plain)


def _device_path() -> ModuleType:
    if mx.default_device().type == mx.cpu:
        return cpu
    return metal if mx.metal.is_available() else plain


def _path() -> ModuleType:
    global _metal_path
    path = _device_path()
    if path is not metal:
        return path
    if _metal_path is None:
        problems = compare(metal, plain).problems
        _metal_path = metal
        if problems:
            _give_up_kernels(f"failed their self-check ({problems[0]})")
    return _metal_path


def _run(check: Callable[[ModuleType], Any]) -> Any:
    path = _path()
    if path is not metal:
        return check(path)
    # The inputs are already evaluated, so an error here is not the program's own.
    try:
        return check(metal)
    except Exception as error:
        _give_up_kernels(f"raised {type(error).__name__} ({error})")
    return check(cpu)


def _give_up_kernels(reason: str) -> None:
    global _metal_path
    # A Mac's CPU reads GPU arrays in place, and does not depend on whatever just went wrong.
    _metal_path = cpu
    tell(f"the Metal kernels {reason}. Arrays are checked on the CPU instead.")
