"""A collective as a replay runs it: from the value that it gave, without the other ranks.

Its node reads what was *received* and this rank's own share. Where the share explains a NaN or
an Inf in the result, the node passes the share on, so that the search leads back to the line that
made it. Any other bad element is born in the node: it arrived.

What was received is integers, in which no scan finds a NaN: the bits of the result, and a code
for each element. All zeros stand for a result that is not known, as if this rank were alone.
"""

from typing import Any

import mlx.core as mx

from mlxnan.checks.dtypes import FORMATS, dtype_name
from mlxnan.graph.nodes import Node

PREFIX = "collective."
SUMS = ("all_sum", "sum_scatter")
BETWEEN_TWO = ("recv", "recv_like")
NAMES = (*SUMS, *BETWEEN_TWO, "all_gather", "all_max", "all_min")

_OWN, _THEIRS, _CANCELLED = range(3)  # cancelled: this rank's Inf became NaN in a sum
_BITS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_FLOATS = {dtype_name(dtype): dtype for dtype in FORMATS}


def name_of(node: Node) -> str | None:
    """Return a collective's name, such as "all_sum", or None for any other node."""
    return node.op.removeprefix(PREFIX) if is_collective(node) else None


def is_collective(node: Node) -> bool:
    """Return whether a node talks to other ranks."""
    return node.op.startswith(PREFIX)


def received_kind(result: mx.array) -> tuple[tuple[int, ...], mx.Dtype]:
    """Return the shape and dtype of what `received` makes of a result."""
    is_float = mx.issubdtype(result.dtype, mx.inexact)
    return (2, *result.shape), _BITS[result.dtype.size] if is_float else result.dtype


def received(name: str, result: mx.array, share: mx.array | None = None) -> mx.array:
    """Encode a result. `share` is from `placed`; without one, all of it counts as other ranks'."""
    dtype, code = received_kind(result)[1], mx.full(result.shape, _THEIRS)
    if share is not None:
        same = (mx.isnan(share) & mx.isnan(result)) | (mx.isinf(share) & (share == result))
        if name in SUMS:
            code = mx.where(mx.isinf(share) & mx.isnan(result), _CANCELLED, code)
        code = mx.where(same, _OWN, code)
    return mx.stack([_as(result, dtype), code.astype(dtype)])


def placed(name: str, share: mx.array, rank: int, size: int) -> mx.array:
    """Return this rank's share in the shape of the result."""
    if name == "all_gather":
        part = mx.atleast_1d(share)
        return mx.concatenate([part if r == rank else mx.zeros_like(part) for r in range(size)])
    return mx.split(share, size)[rank] if name == "sum_scatter" else share


def replayed(
    name: str, given: mx.array, share: mx.array | None = None, *, dtype: str, rank: int, size: int
) -> mx.array:
    """Run a collective alone. `dtype` is a name, so that a replay in a wider dtype keeps it."""
    theirs, code = _as(given[0], _FLOATS.get(dtype, given.dtype)), given[1]
    if share is None:
        return theirs

    def merged(own: mx.array) -> mx.array:
        if dtype in _FLOATS:
            own = mx.where(code == _CANCELLED, own - own, own)
        return mx.where(code == _THEIRS, theirs.astype(own.dtype), own)

    # As in MLX, the gradient of the result goes to the share without passing between ranks.
    merge: Any = mx.custom_function(merged)
    merge.vjp(lambda primal, cotangent, output: cotangent)
    merge.jvp(lambda primal, tangent: tangent)
    return merge(placed(name, share, rank, size))


def _as(array: mx.array, dtype: mx.Dtype) -> mx.array:
    return array if array.dtype == dtype else array.reshape(-1).view(dtype).reshape(array.shape)
