"""`mlxnan.scan`, and the measuring of one array, which the scan of files shares."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxnan.checks import Statistics, statistics
from mlxnan.checks.blocks import Tally, add_up
from mlxnan.checks.dtypes import dtype_name
from mlxnan.compat import is_random_state
from mlxnan.record.state import paused
from mlxnan.report.sections.headroom import FLOAT16_OVERFLOWS_AT
from mlxnan.scanning.results import ArrayScan, Scan
from mlxnan.scanning.tensors import RUN, runs_of


def scan(tree: Any) -> Scan:
    """Count the NaN and Inf in an array, a tree of arrays or an `nn.Module`.

    It evaluates the arrays, and never raises an alarm.

    Args:
        tree: An MLX or numpy array, an `nn.Module`, or nested dicts, lists and tuples of them.

    Returns:
        A mapping from each dotted name to its counts, first bad index and finite range. Its
        `found` says whether any array is not finite, and it prints those that need a look.

    Example:
        >>> result = mlxnan.scan({"weight": mx.array([1.0, mx.nan])})
        >>> result.found, result["weight"].nan, result["weight"].first_bad
        (True, 1, (1,))
    """
    if not _is_array(tree) and _children(tree) is None:
        raise TypeError(
            "tree must be an array, an nn.Module, or a dict, list or tuple of them, "
            f"but got {type(tree).__name__}"
        )
    found: dict[str, ArrayScan] = {}
    with paused():
        for name, array in _named(tree, (), ()):
            while name in found:  # {"a.b": x, "a": {"b": y}} must lose neither
                name += "'"
            found[name] = _measure(array)
    return Scan(found)


def _is_array(value: Any) -> bool:
    return isinstance(value, mx.array) or (
        isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc"
    )


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, dict):
        return list(dict.items(tree))  # a module may have a layer called `items`
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, (list, tuple)) or is_random_state(tree):
        return list(enumerate(tree))
    return None


def _named(tree: Any, path: tuple[str, ...], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if id(tree) in above:  # a layer may hold its model
        return
    if _is_array(tree):
        yield ".".join(path), tree
    for key, child in _children(tree) or ():
        yield from _named(child, (*path, str(key)), (*above, id(tree)))


def _measure(array: Any) -> ArrayScan:
    if not isinstance(array, mx.array):
        return measure_runs(array.dtype.name, array.shape, runs_of(np.asarray(array), RUN))
    return _result(dtype_name(array.dtype), array.shape, statistics(array))


def measure_runs(dtype: str, shape: tuple[int, ...], runs: Iterable[NDArray[Any]]) -> ArrayScan:
    """Scan an array that comes as flat runs, which follow one another in row-major order."""
    tallies, offset = {}, 0
    with np.errstate(all="ignore"):  # decoding a NaN or an Inf is no cause for a warning
        for found in map(_statistics, runs):
            first = None if found.first_bad is None else found.first_bad[0]
            low, high = found.finite_min, found.finite_max
            ends = None if low is None or high is None else (low, high)
            tallies[offset] = Tally(found.nan, found.posinf, found.neginf, first, ends)
            offset += found.size
    return _result(dtype, shape, add_up(tallies, shape))


def _result(dtype: str, shape: tuple[int, ...], found: Statistics) -> ArrayScan:
    ends = found.finite_min, found.finite_max
    # Integers are indices or packed bits, which nobody casts to float16.
    overflows = any(isinstance(end, float) and abs(end) >= FLOAT16_OVERFLOWS_AT for end in ends)
    counts = found.nan, found.posinf, found.neginf
    return ArrayScan(dtype, tuple(shape), *counts, found.first_bad, *ends, overflows)


def _statistics(run: NDArray[Any]) -> Statistics:
    if run.dtype.kind not in "biufc":  # text, bytes or dates
        return Statistics(run.size, 0, 0, 0, None, None, None)
    if run.dtype.itemsize > 8:
        return _wide_statistics(run)
    # By name, because MLX would narrow float64, and because a name has the native byte order.
    name = run.dtype.name
    dtype = mx.bool_ if name == "bool" else getattr(mx, name)
    return statistics(mx.array(np.require(run, name, ["C", "A"]), dtype=dtype))


def _wide_statistics(run: NDArray[Any]) -> Statistics:
    """For complex128 and long doubles, which MLX lacks, and which a cast could turn into Inf."""
    finite = np.isfinite(run)
    parts = [run.real, run.imag] if run.dtype.kind == "c" else [run]
    narrow = np.zeros(run.size, np.complex64)
    for part, narrow_part in zip(parts, (narrow.real, narrow.imag), strict=False):
        narrow_part[:] = np.where(np.isfinite(part), 0, part)
    values = np.concatenate([part[finite] for part in parts])
    values = values.clip(-sys.float_info.max, sys.float_info.max)
    low, high = (float(values.min()), float(values.max())) if values.size else (None, None)
    return replace(statistics(mx.array(narrow)), finite_min=low, finite_max=high)
