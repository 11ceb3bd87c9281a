"""Whether two runs gave the same values. On a GPU, scatter adds sum in a new order each time."""

import math

import mlx.core as mx

from mlxnan.diagnose import masks, trials
from mlxnan.graph import spelling
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Var, walk
from mlxnan.graph.program import Program

# How many times further than two eager runs are from each other a third run may be.
_SPREAD = 4


def same(a: mx.array, b: mx.array) -> bool:
    """Are they equal? A zero of the other sign is not: it decides the sign of a later Inf."""
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not mx.array_equal(a, b, equal_nan=True):
        return False
    return not mx.issubdtype(a.dtype, mx.floating) or bool(
        mx.array_equal(1 / a, 1 / b, equal_nan=True)
    )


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


def is_unordered(program: Program) -> bool:
    """Does it sum or multiply in a scatter on a GPU, as the gradient of any gather does?"""
    if all(spelling.device_name(node.device) == "cpu" for node in walk(program.graph.nodes)):
        return False
    mx.eval(program.arguments)
    labels = {maker.label for maker in Dag(program.eager()).makers.values()}
    return any(x.startswith("Scatter") and x.endswith(("Sum", "Prod")) for x in labels)


def _distance(array: mx.array, reference: mx.array) -> float | None:
    var = Var(reference.dtype)
    return trials.distance({var: array}, {var: reference})


def _half_the_digits(array: mx.array) -> float:
    return math.sqrt(mx.finfo(mx.real(array).dtype).eps)
