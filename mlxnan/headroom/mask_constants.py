"""Tells a large finite number that stands for infinity, as in a mask, from a large activation."""

import math
from collections.abc import Iterable

import mlx.core as mx

from mlxnan.checks import Statistics
from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import ops
from mlxnan.graph.nodes import Node
from mlxnan.origin.mask_overflow import SMALLEST
from mlxnan.report.sections.headroom import LIMITS

# Masked scores may be scaled down on their way to the softmax.
_SHRINKS_BY = 64


def ends(found: Statistics) -> list[float]:
    """Return the ends of an array's finite range that are large enough to be a mask constant."""
    return [end for end in (found.finite_min, found.finite_max) if end and abs(end) >= SMALLEST]


def written(node: Node, given: list[float], array: mx.array, found: Statistics) -> float | None:
    """Return the mask constant that an op put into its output, of the numbers it was `given`."""
    name = ops.display_name(node)
    if name == "nan_to_num":  # which writes the dtype's limit unless it is given a number
        given = [*given, LIMITS[dtype_name(array.dtype)]]
    for end in ends(found):
        writes = name in ops.WRITE_A_CONSTANT or (end < 0 and name in ops.WRITE_A_FLOOR)
        if _is_among(abs(end), map(abs, given)) and (writes or _is_zero_or(end, array, found)):
            return end
    return None


def unused(node: Node, given: list[float], found: Statistics) -> float | None:
    """Return the constant of a mask that hides nothing in this batch."""
    name, all_zero = ops.display_name(node), found.finite_min == found.finite_max == 0
    masking = name == "where" or (name == "multiply" and all_zero)
    return next((number for number in given if number < 0 and masking), None)


def in_data(array: mx.array, found: Statistics, known: Iterable[float]) -> float | None:
    """Return the mask constant in an input. Earlier evaluations wrote those in `known`."""
    least = -LIMITS[dtype_name(array.dtype)]
    for end in ends(found):
        if end == least or _is_among(end, known) or _is_zero_or(end, array, found):
            return end
    return None


def carried(arriving: list[float], found: Statistics) -> float | None:
    """Return what has become of the operands' mask constants, if the output still holds them."""
    if not arriving:
        return None
    nearest = min(arriving, key=abs)
    kept = [end for end in ends(found) if abs(end) >= abs(nearest) / _SHRINKS_BY]
    return max(kept, key=lambda end: end * nearest > 0, default=None)


def without(constant: float, array: mx.array) -> mx.array:
    """Return the array with 0 for each masked element."""
    edge = max(abs(constant) / _SHRINKS_BY, SMALLEST / 2)
    return mx.where(array <= -edge if constant < 0 else array >= edge, 0, array)


def _is_among(value: float, numbers: Iterable[float]) -> bool:
    return any(math.isclose(value, number, rel_tol=0.01) for number in numbers)


def _is_zero_or(end: float, array: mx.array, found: Statistics) -> bool:
    """Return whether it holds only 0 and `end`. One positive number throughout is no mask."""
    if end > 0 and found.finite_min != 0:
        return False
    return bool(((array == 0) | (array == end)).all())
