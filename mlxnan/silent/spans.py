"""The least and the greatest value that integers can have, from the ops that made them.

Most indices are in range by construction, as those of an argmax are. This shows it without
evaluating them.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Call, Node, Var
from mlxnan.graph.ops import JOINS, POSITIONS, SELECTIONS
from mlxnan.silent import swallowers

Span = tuple[int, int]
SpanOf = Callable[[Any], Span | None]  # of an operand, which may be a number
# Each of these is least and greatest where its operands are.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
}


def selects_from(node: Node, call: Call) -> Var | None:
    """The operand that holds every value of the outputs, if there is one."""
    source = call[0][0] if call[0] and ops.display_name(node) in SELECTIONS else None
    return source if isinstance(source, Var) and source.dtype == node.outputs[0].dtype else None


def span(node: Node, call: Call, of: SpanOf) -> Span | None:
    """Of the integer outputs of a node. None if it is not known, or if they could wrap around."""
    low, high = _range(node.outputs[0].dtype)

    def fitting(found: Span | None) -> Span | None:
        return found if found and low <= found[0] and found[1] <= high else None

    return fitting(_unwrapped(node, call, lambda item: fitting(of(item))))


def union(spans: list[Span | None]) -> Span | None:
    known = [each for each in spans if each is not None]
    if not known or len(known) < len(spans):
        return None
    return min(low for low, _ in known), max(high for _, high in known)


@functools.cache
def _range(dtype: mx.Dtype) -> Span:
    fits = np.iinfo(dtype_name(dtype))
    return fits.min, fits.max


def _unwrapped(node: Node, call: Call, of: SpanOf) -> Span | None:
    name, (args, kwargs) = ops.display_name(node), call
    if name in POSITIONS:
        return 0, swallowers.choices(node, call) - 1
    if not args:
        return None
    if name in SELECTIONS:
        return of(args[0])
    if name in JOINS:
        return union([of(item) for item in trees.leaves(args[0])])
    if name == "where":
        return union([of(item) for item in args[1:3]]) if len(args) == 3 else None
    if name == "arange":
        plain = all(type(item) is int for item in args) and kwargs.keys() <= {"dtype", "stream"}
        steps = range(*args) if plain else None
        return (min(steps[0], steps[-1]), max(steps[0], steps[-1])) if steps else None
    if len(args) != 2:
        return None
    left, right = map(of, args[::-1] if ops.is_reflected(node) else args)
    return _of_arithmetic(name, left, right)


def _of_arithmetic(name: str, left: Span | None, right: Span | None) -> Span | None:
    if name == "remainder" and right and right[0] > 0:
        return 0, right[1] - 1
    if left is None or right is None:
        return None
    if name == "floor_divide" and left[0] >= 0 and right[0] > 0:
        return left[0] // right[1], left[1] // right[0]
    if name not in _MONOTONE:
        return None
    corners = list(itertools.starmap(_MONOTONE[name], itertools.product(left, right)))
    return min(corners), max(corners)
