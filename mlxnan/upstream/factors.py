"""Finds a Cholesky factorization that failed before an origin.

MLX raises no error for a matrix that is not positive definite. It stops at the first pivot that is
not positive, leaves that on the diagonal, and returns finite values that are no factor.
"""

import math
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlxnan.graph import trees
from mlxnan.graph.nodes import Input
from mlxnan.graph.walk import walk
from mlxnan.upstream.finding import Finding
from mlxnan.upstream.tensors import Tensor, as_float64

_CHOLESKY = "linalg.cholesky"
_MOST_EARLIER = 2  # evaluations, one behind the other


def failed_before(tensor: Tensor, depth: int = _MOST_EARLIER) -> Iterator[Finding | None]:
    """Yield a finding for each failed factorization that a tensor is computed from."""
    run, tapped = tensor.run, tensor.run.tapped
    for number in sorted(tapped.ancestors([tensor.number], tapped.values)):
        each = Tensor(run, number)
        if each.node and each.name == _CHOLESKY and number not in tapped.bad:
            yield _failure(each)
        elif each.input and _may_follow_one(each.input, depth) and (made := run.before(number)):
            yield from failed_before(made, depth - 1)


def _may_follow_one(given: Input, depth: int) -> bool:
    """Return whether an input is worth a replay of the evaluation that made it."""
    if not depth or given.link is None or (graph := given.link.graph) is None:
        return False
    if any(node.op.endswith(_CHOLESKY) for node in walk(graph.nodes)):
        return True
    return any(_may_follow_one(x, depth - 1) for x in graph.inputs.values())


def _failure(factor: Tensor) -> Finding | None:
    """Return the first bad pivot, and the factor that a jitter on the diagonal gives."""
    assert factor.node is not None
    is_bad = as_float64(factor.array).diagonal(axis1=-2, axis2=-1) <= 0
    if not is_bad.any() or [x.shape for x in factor.operands] != [factor.shape]:
        return None
    matrices, dtype, size = factor.operands[0].array, factor.layout.dtype, factor.shape[-1]
    args, kwargs = trees.fill(factor.node.template, [matrices])
    upper = bool(kwargs.get("upper", args[1] if args[1:] else False))
    has_failed = np.asarray(is_bad.any(-1))
    failed = as_float64(matrices)[has_failed]
    if not np.isfinite(failed).all():
        return None
    eigenvalues = np.linalg.eigvalsh(failed, "U" if upper else "L")
    least, noise = eigenvalues[:, 0], np.abs(eigenvalues).max(-1) * mx.finfo(dtype).eps
    jitter = 10.0 ** math.ceil(math.log10((2 * np.abs(least) + noise).max() or 1e-6))
    with mx.stream(mx.cpu):
        mended = mx.linalg.cholesky(matrices + jitter * mx.eye(size, dtype=dtype), upper)
        if not (mx.diagonal(mended, 0, -2, -1) > 0).all():
            return None
    first = tuple(map(int, np.argwhere(is_bad)[0]))
    return Finding(
        "factorization",
        factor.at((*first, first[-1])),
        wrong=np.broadcast_to(has_failed[..., None, None], factor.shape),
        exact_values=as_float64(mended),
        # A jitter that is more than rounding would make it another matrix, and is no advice.
        constant=jitter if (-least <= size * noise).all() else None,
        eigenvalues=(float(least[0]), float(eigenvalues[0, -1])),
        is_strict=True,
    )
