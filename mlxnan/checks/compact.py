"""Stores an array that repeats itself as a broadcast. MLX's ops on a broadcast scalar stay one."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlxnan.checks import cpu, paths

SMALL = 1 << 12  # elements, for which it is not worth it


def compact(array: mx.array) -> None:
    """Make an evaluated array, in place, a broadcast along each axis on which no bit changes."""
    if array.size <= SMALL or array.itemsize > 4:
        return
    stored = cpu.stored_values(array)
    core = stored.view(f"u{array.itemsize}")
    if core.min() == core.max():
        core = core[(slice(1),) * core.ndim]
    for axis in range(core.ndim):
        first = core[(slice(None),) * axis + (slice(1),)]
        if first.size < core.size and (core == first).all():
            core = first
    if core.size < stored.size:
        _overwrite(array, mx.array(np.ascontiguousarray(core)).view(array.dtype, stream=mx.cpu))


def free_all_nan(arrays: Sequence[mx.array]) -> None:
    """Make each array that holds nothing but NaN, in place, a broadcast of one NaN."""
    large = [x for x in arrays if x.size > SMALL and mx.issubdtype(x.dtype, mx.floating)]
    for array, counts in zip(large, paths.statistics_of_each(large), strict=True):
        if counts.nan == array.size and array.dtype != mx.float64:
            _overwrite(array, mx.array(math.nan, array.dtype))


def _overwrite(array: mx.array, core: mx.array) -> None:
    whole = mx.broadcast_to(core, array.shape, stream=mx.cpu)
    mx.eval(whole)
    array[:] = whole  # an update of all of an array takes its place, and copies nothing
