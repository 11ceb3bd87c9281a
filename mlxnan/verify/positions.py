"""Tells positions, which a narrow float must keep apart, from values that it may round."""

import mlx.core as mx
import numpy as np

from mlxnan.graph import ops
from mlxnan.graph.walk import Visit
from mlxnan.verify.flow import Flow

_SHORTEST = 4  # values in a row, to be taken for positions
_EVEN = 0.05  # by which the steps between positions may differ, as float32 rounds them too
_LARGEST_EXACT = 2**24  # whole number of float32


class Uses:
    """The values of a graph that become angles, and those that are cast back to integers."""

    def __init__(self, flow: Flow) -> None:
        names = flow.names

        def casts_to_integers(visit: Visit) -> bool:
            is_integer = mx.issubdtype(visit.node.outputs[0].dtype, mx.integer)
            return names[visit] == "astype" and bool(is_integer)

        self.as_integers = flow.before(casts_to_integers, lambda v: names[v] in ops.MOVES)
        self.as_integers -= {v for v, name in names.items() if name not in ops.CASTS}
        self.as_angles = flow.before(
            lambda visit: names[visit] in ops.PERIODIC,
            lambda visit: names[visit] in ops.MOVES or names[visit] in ops.MAKE_POSITIONS,
        )


def rounds_whole_numbers(arrays: list[mx.array], dtype: mx.Dtype) -> mx.array:
    """Return whether one of some arrays has only whole numbers, and `dtype` lacks one of them."""

    def rounds(x: mx.array) -> mx.array:
        is_whole = ((x == mx.round(x)) & (mx.abs(x) <= _LARGEST_EXACT)).all()
        return is_whole & (x.astype(dtype).astype(mx.float32) != x).any()

    return mx.stack([rounds(x.astype(mx.float32)) for x in arrays]).any()


def lines(narrow: mx.array, exact: mx.array) -> list[mx.array]:
    """Return the last line of both arrays along each axis, as two rows of float32."""
    long_axes = [axis for axis, length in enumerate(exact.shape) if length >= _SHORTEST]
    indices = [tuple(slice(None) if i == a else -1 for i in range(exact.ndim)) for a in long_axes]
    return [mx.stack([narrow[at].astype(mx.float32), exact[at]]) for at in indices]


def merges(line: mx.array) -> bool:
    """Return whether neighbours are equal that should be whole or evenly spaced, and in order."""
    narrow, exact = np.asarray(line)
    steps = np.diff(exact)
    if not ((steps > 0).all() or (steps < 0).all()) or np.diff(narrow).all():
        return False
    return bool((exact == exact.round()).all() or np.ptp(steps) <= _EVEN * abs(steps[0]))
