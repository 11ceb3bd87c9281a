"""Makes an op safe to run on values that the program never gave it, or says that it cannot be.

MLX checks no index, and reads stray memory or crashes. LAPACK's iterative solvers, given a NaN
or an Inf, print a line and end the process, or never return.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.nodes import Call, Graph, Node
from mlxnan.graph.walk import walk

_SAMPLER, _NORM = "random.multivariate_normal", "linalg.norm"
# The leading parameters of each op that calls such a solver. The matrix is named "a" or "cov".
_SOLVERS = {
    **dict.fromkeys(("linalg.eig", "linalg.eigvals", "linalg.svd", "linalg.pinv"), "a"),
    **dict.fromkeys(("linalg.eigh", "linalg.eigvalsh"), "a UPLO"),
    _NORM: "a ord axis keepdims",
    _SAMPLER: "mean cov",
}


def run(op: str, function: Callable[..., Any], call: Call) -> list[mx.array]:
    """Call `function`, which runs `op`. On values that are safe, its outputs are unchanged."""
    args, kwargs = indexing.clamped(op, call)
    given = {name: x for name, (_, x) in indexing.by_name(_SOLVERS.get(op, ""), call).items()}
    matrix = given.get("cov" if op == _SAMPLER else "a") if op in _SOLVERS else None
    if not isinstance(matrix, mx.array) or (op == _NORM and not _is_spectral(matrix, given)):
        return trees.arrays(function(*args, **kwargs))
    # 0 where the matrix is finite, and NaN elsewhere. Only the CPU has LAPACK and float64.
    flags = mx.stop_gradient(mx.subtract(matrix, matrix, stream=mx.cpu), stream=mx.cpu)
    finite = mx.where(mx.equal(flags, 0, stream=mx.cpu), matrix, 0, stream=mx.cpu)
    args, kwargs = trees.map_arrays(lambda x: finite if x is matrix else x, call)
    outputs = trees.arrays(function(*args, **kwargs))
    return [_spoiled(op, output, flags, given) for output in outputs]


def _is_spectral(matrix: mx.array, given: dict[str, Any]) -> bool:
    """Return whether a norm is computed from singular values."""
    axis = given.get("axis")
    axes = matrix.ndim if axis is None else 1 if isinstance(axis, int) else len(axis)
    return axes == 2 and given.get("ord") in (2, -2, "nuc")


def _spoiled(op: str, output: mx.array, flags: mx.array, given: dict[str, Any]) -> mx.array:
    """Return `output` with NaN for all that comes from a matrix with a flagged element."""
    if "UPLO" in _SOLVERS[op]:  # the other triangle is never read
        is_upper = compat.eigh_reads_upper(given.get("UPLO", "L"))
        flags = (mx.triu if is_upper else mx.tril)(flags, stream=mx.cpu)
    axes = given.get("axis") or (-2, -1)
    total = mx.sum(mx.abs(flags, stream=mx.cpu), axes, given.get("keepdims", False), stream=mx.cpu)
    added = 1 if op == _SAMPLER else output.ndim - total.ndim
    total = total.reshape((*total.shape, *[1] * added), stream=mx.cpu)
    # Adding 0 would lose the sign of a zero.
    return mx.subtract(output, total.astype(output.dtype, stream=mx.cpu), stream=mx.cpu)


def crashing_op(graph: Graph) -> str | None:
    """Return the first op that could end the process on other values, whatever we do."""
    return next((ops.display_name(node) for node in walk(graph.nodes) if _may_crash(node)), None)


def _may_crash(node: Node) -> bool:
    """Return whether an op may crash. An opaque one may hold a gather or a call of LAPACK."""
    is_hidden = node.op == "opaque" and node.options["name"] in ops.HIDE_MLX_OPS
    return is_hidden or compat.may_crash_on_other_values(node.op)
