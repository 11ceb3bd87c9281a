"""Whether two runs gave the same values. On a GPU, scatter adds sum in a new order each time."""

import math
from collections.abc import Mapping
from typing import TypeVar

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import NARROW, stream_for
from mlxnan.checks.masks import Mask

K = TypeVar("K")

# How many times further than two eager runs are from each other a third run may be.
_SPREAD = 4


def same(a: mx.array, b: mx.array) -> bool:
    """Are they equal? A zero of the other sign is not: it decides the sign of a later Inf."""
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not mx.array_equal(a, b, equal_nan=True):
        return False
    return not mx.issubdtype(a.dtype, mx.floating) or bool(
        mx.array_equal(1 / a, 1 / b, equal_nan=True)
    )


def equal(a: mx.array, b: mx.array) -> Mask:
    """Return the elements that are equal, or NaN in both."""
    return mx.equal(a, b, stream=stream_for(a)) | (masks.nan(a) & masks.nan(b))


def close(array: mx.array, reference: mx.array, again: mx.array | None = None) -> bool:
    """Do they agree to half of the dtype's digits, or about as well as `again`, a second run?"""
    if array.shape != reference.shape:
        return False
    if not masks.is_float(reference) or not reference.size:
        return bool(mx.array_equal(array, reference))
    either = masks.bad(array) | masks.bad(reference)
    if (either & (array != reference) & ~(masks.nan(array) & masks.nan(reference))).any():
        return False
    distance = _distance(array, reference)
    if distance is None:  # no value of the reference is finite and other than 0
        return not mx.where(either, False, array != reference).any()
    if distance <= _half_the_digits(reference):
        return True
    return again is not None and distance <= _SPREAD * (_distance(again, reference) or 0)


def noise(array: mx.array) -> float:
    """The largest difference in one element that `close` lets pass."""
    if not masks.is_float(array) or not array.size:
        return 0.0
    largest: float = mx.abs(mx.where(masks.bad(array), 0, array)).max().item()
    return largest * _half_the_digits(array)


def _distance(array: mx.array, reference: mx.array) -> float | None:
    return distance({0: array}, {0: reference})


def _half_the_digits(array: mx.array) -> float:
    return math.sqrt(mx.finfo(mx.real(array).dtype).eps)


def distance(changed: Mapping[K, mx.array], reference: Mapping[K, mx.array]) -> float | None:
    """Per result, the largest difference over the largest magnitude; then the largest of those."""
    ratios = []
    for var, old in reference.items():
        both = ~masks.bad(old) & ~masks.bad(changed[var])
        wide = mx.float32 if old.dtype in NARROW else old.dtype
        old, new = (mx.where(both, x.astype(wide), 0) for x in (old, changed[var]))
        scale, gap = mx.abs(old).max().item(), mx.abs(new - old).max().item()
        if both.any() and (scale or not gap):
            ratios.append(min(gap / scale, 1e300) if gap else 0.0)
    return max(ratios, default=None)
