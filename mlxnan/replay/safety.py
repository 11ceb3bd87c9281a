"""Makes an op safe to run on values that the program never gave it, or says that it cannot be.

MLX checks no index, and reads stray memory or crashes. LAPACK's iterative solvers, given a NaN
or an Inf, print a line and end the process, or never return.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.nodes import Call, Graph, Node
from mlxnan.graph.walk import walk

_SAMPLER, _NORM = "random.multivariate_normal", "linalg.norm"
# The leading parameters of each op that calls such a solver. The matrix is named "a" or "cov".
SOLVERS = {
    **dict.fromkeys(("linalg.eig", "linalg.eigvals", "linalg.svd", "linalg.pinv"), "a"),
    **dict.fromkeys(("linalg.eigh", "linalg.eigvalsh"), "a UPLO"),
    _NORM: "a ord axis keepdims",
    _SAMPLER: "mean cov",
}


def run(op: str, function: Callable[..., Any], call: Call) -> list[mx.array]:
    """Call `function`, which runs `op`. On values that are safe, its outputs are unchanged."""
    args, kwargs = indexing.clamped(op, call)
    if not isinstance(matrix := matrix_of(op, call), mx.array):
        return trees.arrays(function(*args, **kwargs))
    # 0 where the matrix is finite, and NaN elsewhere. Only the CPU has LAPACK and float64.
    flags = mx.stop_gradient(mx.subtract(matrix, matrix, stream=mx.cpu), stream=mx.cpu)
    finite = mx.where(mx.equal(flags, 0, stream=mx.cpu), matrix, 0, stream=mx.cpu)
    args, kwargs = trees.map_arrays(lambda x: finite if x is matrix else x, call)
    outputs = trees.arrays(function(*args, **kwargs))
    return [_spoiled(op, output, flags, _named(op, call)) for output in outputs]


def matrix_of(op: str, call: Call) -> Any:
    """Return the array, or the `Var`, that a call gives to such a solver. None if it has none."""
    given = _named(op, call) if op in SOLVERS else {}
    matrix = given.get("cov" if op == _SAMPLER else "a")
    return None if op == _NORM and not _is_spectral(matrix, given) else matrix


def unsolvable(op: str, call: Call, matrix: mx.array) -> Mask:
    """Return the elements for which the solver would raise or end the process."""
    return _read(op, (masks.nan if only_raises(op) else masks.bad)(matrix), _named(op, call))


def only_raises(op: str) -> bool:
    """Return whether a solver that is given a NaN raises, and so leaves the process alive."""
    ends_it = op in ("linalg.eig", "linalg.eigvals")
    return not ends_it and not compat.may_crash_on_other_values("linalg.svd")


def _named(op: str, call: Call) -> dict[str, Any]:
    return {name: x for name, (_, x) in indexing.by_name(SOLVERS[op], call).items()}


def _read(op: str, flags: mx.array, given: dict[str, Any]) -> mx.array:
    """Return `flags` with 0 in a triangle that the op never reads."""
    if "UPLO" not in SOLVERS[op]:
        return flags
    is_upper = compat.eigh_reads_upper(given.get("UPLO", "L"))
    return (mx.triu if is_upper else mx.tril)(flags, stream=mx.cpu)


def _is_spectral(matrix: Any, given: dict[str, Any]) -> bool:
    """Return whether a norm is computed from singular values."""
    axis = given.get("axis")
    axes = getattr(matrix, "shape", None) if axis is None else axis
    is_of_matrices = axes is not None and not isinstance(axes, int) and len(axes) == 2
    return is_of_matrices and given.get("ord") in (2, -2, "nuc")


def _spoiled(op: str, output: mx.array, flags: mx.array, given: dict[str, Any]) -> mx.array:
    """Return `output` with NaN for all that comes from a matrix with a flagged element."""
    flags = _read(op, flags, given)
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
