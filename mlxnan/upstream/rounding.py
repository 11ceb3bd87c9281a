"""Follows a value that exact arithmetic would not give back to the op that made the error."""

from dataclasses import replace

import numpy as np

from mlxnan.checks import masks
from mlxnan.graph import ops
from mlxnan.graph.devices import smallest_normal
from mlxnan.upstream import logic
from mlxnan.upstream.exact import Exact, compute
from mlxnan.upstream.finding import Finding
from mlxnan.upstream.tensors import Elements, Tensor, as_float64, maker, sources

_SUMS = ("add", "subtract")
_CAN_CANCEL = {*_SUMS, *ops.PRODUCTS, "sum", "mean", "var", "cumsum", "inner", "einsum"}
_CHEAP = 1 << 22  # elements in float64
_CASTS = ops.PURE_CASTS | {"input"}


def is_far(real: np.ndarray | float, exact: np.ndarray | float) -> np.ndarray:
    """Return which finite values are off by half of the exact one: 0, the wrong sign or size."""
    return np.asarray(np.isfinite(real) & (np.abs(real - exact) > 0.5 * np.abs(exact)))


def follow_error(element: Elements, exact: Exact) -> Finding | None:
    """Return the op at which one element first became far from its exact value."""
    while (earlier := _carried_error(element := maker(element), exact)) is not None:
        element = earlier
    tensor, real, true = element.tensor, element.values[0], exact.at(element)[0]
    wrong = is_far(as_float64(tensor.array), exact.of(tensor))
    if not masks.is_float(tensor.layout):
        return Finding("wrap", element, true, wrong, exact.of(tensor))
    if true <= 0 and (ended := logic.ended_schedule(element)):
        return ended
    given = [part for part in sources(element) if len(part.flat)]
    if tensor.name in _SUMS and any(part.values[0] for part in given):
        return _rounded_term(element, given, exact) or Finding(
            "cancellation", element, true, wrong, exact.of(tensor)
        )
    is_lost = real == 0 and abs(true) < smallest_normal(tensor.layout.dtype)
    return Finding(
        "underflow" if is_lost else "cancellation", element, true, wrong, exact.of(tensor)
    )


def follow_overflow(element: Elements, exact: Exact) -> Finding | None:
    """Return `follow_error` for an operand that is huge, or has its sign, only by an error."""
    # Otherwise a true overflow in a large model would pay for float64 in vain.
    if exact.size > _CHEAP and not exact.follows_a_difference(element.tensor):
        return None
    if not is_far(element.values, exact.at(element))[0]:
        return None
    found = follow_error(element, exact)
    # An `exp` or a power makes a large error of a small one, and nothing has cancelled there.
    if found is None or (
        found.cause == "cancellation" and found.elements.tensor.name not in _CAN_CANCEL
    ):
        return None
    return replace(found, is_strict=True)


def error_at(elements: Elements) -> Finding | None:
    """Return `follow_error` for an op that lies too far back for the origin's exact values."""
    exact, first = Exact([elements.tensor]), elements.where(np.array([0]))
    is_wrong = exact.knows(first.tensor) and is_far(first.values, exact.at(first))[0]
    return follow_error(first, exact) if is_wrong else None


def _carried_error(element: Elements, exact: Exact) -> Elements | None:
    """Return an operand's element that is far off itself, if that explains the error."""
    tensor = element.tensor
    if not exact.knows(tensor):
        return None
    given = sources(element) or _own_matrix(element)
    suspects = [x.where(is_far(x.values, exact.at(x))) for x in given]
    if not (suspects := [x for x in suspects if len(x.flat)]):
        return None
    real, true = element.values[0], exact.at(element)[0]
    before = _result(element, [])
    for mended in (*([x] for x in suspects), suspects):
        after = _result(element, [(x, exact.at(x)) for x in mended])
        # Beside a lost epsilon, even the operands as they are give nearly the exact result.
        if after != before and abs(after - true) <= 0.5 * abs(real - true):
            worst = np.abs(mended[0].values - exact.at(mended[0])).argmax()
            return mended[0].where(np.array([worst]))
    return None


def _own_matrix(element: Elements) -> list[Elements]:
    """Return the matrix that an eigenvalue comes from, which MLX has no gradient to tell."""
    if not element.tensor.name.startswith("linalg.eig"):
        return []
    matrices = element.tensor.operands[0]
    size = matrices.shape[-1]
    return [Elements(matrices, element.flat[0] // size * size**2 + np.arange(size**2))]


def _result(element: Elements, changes: list[tuple[Elements, np.ndarray]]) -> float:
    """Return what the op gives in float64 for its real operands, with some elements changed."""
    tensor = element.tensor
    operands = {operand: as_float64(operand.array) for operand in tensor.operands}
    for part, values in changes:
        operands[part.tensor].flat[part.flat] = values
    return float(compute(tensor, list(operands.values())).flat[element.flat[0]])


def _rounded_term(element: Elements, given: list[Elements], exact: Exact) -> Finding | None:
    """Return where a term rounded onto the other, as `p` does in `1 - p`. Else they cancelled."""
    inexact = [x for x in given if x.values[0] != exact.at(x)[0]]
    if len(inexact) == 1 and (len(given) == 1 or element.values[0] == 0):
        return follow_edge(inexact[0], exact)
    found = [follow_edge(x, exact) for x in inexact] if element.values[0] == 0 else []
    # Two values that one cast has made equal, such as timestamps.
    makers = {(each.elements.tensor.site.frame, each.elements.tensor.name) for each in found}
    return found[0] if len(makers) == 1 and found[0].elements.tensor.name in _CASTS else None


def follow_edge(element: Elements, exact: Exact) -> Finding:
    """Return the op that rounded one element onto, or just past, a bound."""
    while (earlier := _carried_rounding(element := maker(element), exact)) is not None:
        element = earlier
    tensor, real = element.tensor, element.values[0]
    values = as_float64(tensor.array)
    wrong = (values == real) & (values != exact.of(tensor))
    return Finding("rounding", element, exact.at(element)[0], wrong, exact.of(tensor))


def _carried_rounding(element: Elements, exact: Exact) -> Elements | None:
    """Return the operand's element that brought the error, if the op added none that matters."""
    if not exact.knows(element.tensor):
        return None
    real, true, own = element.values[0], exact.at(element)[0], _result(element, [])
    if own != real and (abs(own - true) < 0.5 * abs(real - true) or _rounds(element.tensor, own)):
        return None
    inexact = [x.where(x.values != exact.at(x)) for x in sources(element)]
    inexact = [x for x in inexact if len(x.flat)]
    if own == real and len(inexact) > 1:  # as in `where`, which reads only one of them
        moving = [x for x in inexact if _result(element, [(x, exact.at(x))]) != own]
        inexact = moving or inexact
    values = {abs(value) for x in inexact for value in x.values}
    return inexact[0].where(np.array([0])) if len(values) == 1 else None


def _rounds(tensor: Tensor, own: float) -> bool:
    """Return whether an op does more than keep a value that is near 1 there, as a square does."""
    return tensor.name not in ("square", "multiply", "power", "sqrt") or abs(abs(own) - 1) > 0.02
