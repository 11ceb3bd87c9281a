"""The comparisons of arrays, and their tolerances."""

from collections.abc import Mapping
from typing import TypeVar

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.blocks import blocks
from mlxnan.checks.dtypes import NARROW, stream_for
from mlxnan.checks.masks import Mask
from mlxnan.checks.pieces import piece_bytes, pieces

K = TypeVar("K")

# How far two right kernels may differ, as a share of an array's largest finite magnitude.
_TOLERANCES = {mx.float16: 0.02, mx.bfloat16: 0.05}
_USUAL_TOLERANCE = 1e-3
_GPU_DRIFT = 0.1  # the same over many steps on a GPU, where training amplifies a reordered sum
# How many times further than two eager runs are from each other a third run may be.
_SPREAD = 4
_BYTES_TO_COMPARE = 20  # for each element, in the temporaries of `distance`


def same(a: mx.array, b: mx.array) -> bool:
    """Return whether arrays are identical. The sign of a zero counts: it may sign an Inf."""
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not mx.array_equal(a, b, equal_nan=True):
        return False
    return not mx.issubdtype(a.dtype, mx.floating) or bool(
        mx.array_equal(1 / a, 1 / b, equal_nan=True)
    )


def equal(a: mx.array, b: mx.array) -> Mask:
    """Return the elements that are equal, or NaN in both."""
    return mx.equal(a, b, stream=stream_for(a)) | (masks.nan(a) & masks.nan(b))


def tolerance(dtype: mx.Dtype) -> float:
    """Return the share of an array's largest finite magnitude by which an element may be off."""
    return _TOLERANCES.get(dtype, _USUAL_TOLERANCE)


def differing(array: mx.array, reference: mx.array, share: float = 0.0) -> Mask:
    """Return the elements that differ by more than the tolerance, and by more than `share`."""
    if not masks.is_float(reference) or not reference.size:
        return array != reference
    bad = masks.bad(array) | masks.bad(reference)
    room = max(share, tolerance(reference.dtype)) * mx.where(bad, 0, mx.abs(reference)).max()
    return mx.where(bad, ~equal(array, reference), mx.abs(array - reference) > room)


def close(array: mx.array, reference: mx.array, again: mx.array | None = None) -> bool:
    """Return whether arrays agree within the tolerance, or about as well as a run `again` does."""
    if array.shape != reference.shape:
        return False
    spread = None
    if again is not None and masks.is_float(reference) and reference.size:
        spread = distance({0: again}, {0: reference})
    return not differing(array, reference, _SPREAD * (spread or 0)).any()


def repeats(array: mx.array, reference: mx.array) -> bool:
    """Return whether two runs of the same steps could give these: on the CPU, only equal ones."""
    if mx.default_device() == mx.Device(mx.cpu) or reference.dtype == mx.float64:
        return bool(mx.array_equal(array, reference, equal_nan=True, stream=mx.cpu))
    if not masks.is_float(reference):
        return True  # a count of right answers may differ, and the floats tell enough
    if not mx.array_equal(bad := masks.bad(reference), masks.bad(array)):
        return False
    return not (differing(array, reference, _GPU_DRIFT) & ~bad).any()


def noise(array: mx.array) -> float:
    """Return the largest difference in one element that `close` lets pass."""
    if not masks.is_float(array) or not array.size:
        return 0.0
    largest: float = mx.abs(mx.where(masks.bad(array), 0, array)).max().item()
    return largest * tolerance(array.dtype)


def distance(changed: Mapping[K, mx.array], reference: Mapping[K, mx.array]) -> float | None:
    """Return the largest difference in a result, as a share of its largest magnitude."""
    comparable = masks.nonempty({key: ~masks.bad(old) for key, old in reference.items()})
    limit, parts = piece_bytes() // _BYTES_TO_COMPARE, []
    for key in comparable:
        new, old = (blocks(x, limit) for x in mx.broadcast_arrays(changed[key], reference[key]))
        parts += [(key, a, b) for (_, a), (_, b) in zip(new, old, strict=True)]
    found: dict[K, tuple[float, float]] = {}  # the largest magnitude and difference
    for piece in pieces(parts, lambda part: _BYTES_TO_COMPARE * part[1].size):
        mx.eval(measures := [_gap(a, b) for _, a, b in piece])
        for (key, _, _), (any_finite, scale, gap) in zip(piece, measures, strict=True):
            if any_finite:
                before = found.get(key, (0, 0))
                found[key] = max(before[0], scale.item()), max(before[1], gap.item())
    known = ((scale, gap) for scale, gap in found.values() if scale or not gap)
    return max((min(gap / scale, 1e300) if gap else 0.0 for scale, gap in known), default=None)


def _gap(new: mx.array, old: mx.array) -> list[mx.array]:
    """Return whether both are finite anywhere, and there the largest old value and difference."""
    both = ~masks.bad(old) & ~masks.bad(new)
    wide = mx.float32 if old.dtype in NARROW else old.dtype
    old, new = (mx.where(both, x.astype(wide), 0) for x in (old, new))
    return [both.any(), mx.abs(old).max(), mx.abs(new - old).max()]
