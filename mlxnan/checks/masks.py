"""Which elements of an array are not finite."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

import mlx.core as mx
import numpy as np

from mlxnan.checks.blocks import unravel
from mlxnan.checks.compact import SMALL, compact
from mlxnan.checks.cpu import stored_values
from mlxnan.checks.dtypes import stream_for
from mlxnan.checks.pieces import pieces

K = TypeVar("K")
Mask: TypeAlias = mx.array
Masks = dict[int, Mask]  # by tap


def is_float(array: mx.array) -> bool:
    """Return whether an array's dtype can hold a NaN."""
    return bool(mx.issubdtype(array.dtype, mx.inexact))


def _either_part(test: Callable[[mx.array], Mask], array: mx.array) -> Mask:
    return test(array.real) | test(array.imag) if array.dtype == mx.complex64 else test(array)


def nan(array: mx.array) -> Mask:
    """Return the mask of the NaN elements."""
    return _either_part(partial(mx.isnan, stream=stream_for(array)), array)


def bad(array: mx.array) -> Mask:
    """Return the mask of the NaN and Inf elements."""
    if not is_float(array):
        return nan(array)
    # Half the primitives of a comparison with Inf.
    return nan(mx.subtract(array, array, stream=stream_for(array)))


def inf(array: mx.array) -> Mask:
    """Return the mask of the Inf elements."""
    return bad(array) & ~nan(array)


def count(mask: Mask) -> int:
    """Count a mask's true elements."""
    if mask.size <= SMALL:
        return int(np.count_nonzero(np.asarray(mask)))
    stored = stored_values(mask)
    return int(np.count_nonzero(stored) * (mask.size // stored.size))


def nonempty(masks: dict[K, Mask]) -> dict[K, Mask]:
    """Evaluate masks, and drop those with no element."""
    _evaluate_compactly(masks)
    return {key: mask for key, mask in masks.items() if count(mask)}


def marks(arrays: dict[K, mx.array]) -> dict[K, mx.array]:
    """Return arrays with the same NaN and Inf. The rest may become 0, to take less room."""
    large = {
        key: mx.where(bad(x), x, 0)
        for key, x in arrays.items()
        if x.size > SMALL and x.itemsize <= 4
    }
    _evaluate_compactly(large)
    return arrays | large


def _evaluate_compactly(arrays: dict[K, mx.array]) -> None:
    # Most come from a temporary of four bytes an element.
    for piece in pieces(arrays.values(), lambda array: 4 * array.size):
        mx.eval(piece)
        for array in piece:
            compact(array)


def merge(*several: Masks) -> Masks:
    """Return the union of the masks of each tap."""
    merged: Masks = {}
    for masks in several:
        for tap, mask in masks.items():
            merged[tap] = merged[tap] | mask if tap in merged else mask
    return merged


def only(shape: tuple[int, ...], index: tuple[int, ...]) -> Mask:
    """Make a mask of one element."""
    mask = mx.zeros(shape, mx.bool_)
    mask[index] = True
    return mask


def first(mask: Mask, how_many: int) -> tuple[Mask, tuple[int, ...]]:
    """Return a mask of only the first few elements, and the index of the last of them."""
    flat: np.ndarray = np.array(mask).reshape(-1)
    last = np.flatnonzero(flat)[how_many - 1]
    flat[last + 1 :] = False
    return mx.array(flat).reshape(mask.shape), unravel(int(last), mask.shape)
