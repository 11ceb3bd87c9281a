"""From values to an `ArrayScan`, whether they come as one MLX array or as runs from a file."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxnan.checks import Statistics, statistics
from mlxnan.checks.blocks import unravel
from mlxnan.checks.dtypes import dtype_name
from mlxnan.report.sections.headroom import FLOAT16_OVERFLOWS_AT
from mlxnan.scanning.results import ArrayScan


def measure_array(array: mx.array) -> ArrayScan:
    return _result(dtype_name(array.dtype), array.shape, statistics(array))


def measure_runs(dtype: str, shape: tuple[int, ...], runs: Iterable[NDArray[Any]]) -> ArrayScan:
    """`runs` are flat, and follow one another in row-major order."""
    total = Statistics(0, 0, 0, 0, None, None, None)
    with np.errstate(all="ignore"):  # decoding a NaN or an Inf is no cause for a warning
        for run in runs:
            total = _joined(total, _statistics(run))
    if total.first_bad is not None:
        total = replace(total, first_bad=unravel(total.first_bad[0], shape))
    return _result(dtype, shape, total)


def _result(dtype: str, shape: tuple[int, ...], found: Statistics) -> ArrayScan:
    ends = found.finite_min, found.finite_max
    # Integers are indices or packed bits, which nobody casts to float16.
    overflows = any(isinstance(end, float) and abs(end) >= FLOAT16_OVERFLOWS_AT for end in ends)
    counts = found.nan, found.posinf, found.neginf
    return ArrayScan(dtype, tuple(shape), *counts, found.first_bad, *ends, overflows)


def _joined(head: Statistics, tail: Statistics) -> Statistics:
    ends = [e for part in (head, tail) for e in (part.finite_min, part.finite_max) if e is not None]
    return Statistics(
        size=head.size + tail.size,
        nan=head.nan + tail.nan,
        posinf=head.posinf + tail.posinf,
        neginf=head.neginf + tail.neginf,
        first_bad=head.first_bad or (tail.first_bad and (head.size + tail.first_bad[0],)),
        finite_min=min(ends, default=None),
        finite_max=max(ends, default=None),
    )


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
