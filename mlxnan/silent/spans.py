"""Interval analysis, which clears most gathers without a replay or an evaluation.

A *span* is the least and greatest value that integers can have, from the ops that made them. Most
indices are in range by construction, as those of an argmax are. `Screen` lists the ops that remain.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from operator import add, mul, sub
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan import checks
from mlxnan.checks.dtypes import INTEGERS, dtype_name
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.indexing import Limit
from mlxnan.graph.nodes import Body, Call, Node, Var
from mlxnan.graph.walk import Visit
from mlxnan.silent import swallowers
from mlxnan.silent.liveness import Live

Span = tuple[int, int]
SpanOf = Callable[[Any], Span | None]  # of an operand, which may be a number
# Each of these is least and greatest where its operands are.
_MONOTONE: dict[str, Callable[[int, int], int]]
_MONOTONE = {"add": add, "subtract": sub, "multiply": mul, "maximum": max, "minimum": min}


def _selects_from(node: Node, call: Call) -> Var | None:
    """Return the operand that holds every value of the outputs, if there is one."""
    source = call[0][0] if call[0] and ops.display_name(node) in ops.SELECTIONS else None
    return source if isinstance(source, Var) and source.dtype == node.outputs[0].dtype else None


def _span_of_outputs(node: Node, call: Call, of: SpanOf) -> Span | None:
    """Return the interval of a node's integer outputs. None if unknown, or if they could wrap."""
    low, high = _range(node.outputs[0].dtype)

    def fitting(found: Span | None) -> Span | None:
        return found if found and low <= found[0] and found[1] <= high else None

    return fitting(_unwrapped(node, call, lambda item: fitting(of(item))))


def _union(spans: list[Span | None]) -> Span | None:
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
    if name in ops.POSITIONS:
        return 0, swallowers.choices(node, call) - 1
    if not args:
        return None
    if name in ops.SELECTIONS:
        return of(args[0])
    if name in ops.JOINS:
        return _union([of(item) for item in trees.leaves(args[0])])
    if name == "where":
        return _union([of(item) for item in args[1:3]]) if len(args) == 3 else None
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


class Suspects(NamedTuple):
    """The ops that need a look, each with the operands to look at."""

    gathers: dict[Visit, list[Var]]  # whose indices may be out of range
    swallowers: dict[Visit, list[Var]]


class Screen:
    """Screens the top-level nodes, in order. `known` has the arrays that they read.

    If those are the program's own, spans stay with their `Var`s for the evaluations to come.
    """

    def __init__(self, known: Mapping[Var, mx.array], are_real: bool) -> None:
        self._known, self._are_real = known, are_real
        self._outer: dict[Var, Span | None] = {}
        # Inside bodies: a span, or the value outside that holds all the values of this one.
        self._inner: dict[Var, Span | Var | None] = {}
        self._may_measure = True

    def suspects(self, top: Live, may_evaluate: bool) -> Suspects:
        """Return a node's suspects. `may_evaluate` lets it measure integers to spare a replay."""
        found = Suspects({}, {})
        self._inner, self._may_measure = {}, may_evaluate
        self._visit(top, Visit(top.node), True, found)
        return found

    def _visit(self, live: Live, visit: Visit, shapes_hold: bool, found: Suspects) -> None:
        node = live.node
        if node.bodies:
            shapes_hold &= node.trace is None or not node.trace.shapeless
            for body, inside in live.inside:
                self._bind(node, body)
                for inner in inside:
                    self._visit(inner, Visit(inner.node, visit, body.role), shapes_hold, found)
                self._hand_out(visit, body)
            return
        call = None
        if shapes_hold and all(var.shape is not None for var in node.inputs):
            call = trees.fill(node.template, node.inputs)
        is_gather = indexing.takes_indices(node.op)
        if is_gather and not (call and self._in_range(visit, call)) and not visit.site.allowed:
            found.gathers[visit] = [var for var in node.inputs if var.dtype in INTEGERS]
        if (floats := swallowers.operands(node)) and not visit.site.allowed:
            found.swallowers[visit] = floats
        if node.outputs[0].dtype in INTEGERS:
            self._note(visit, node.outputs, self._of_outputs(node, call) if call else None)

    def _bind(self, node: Node, body: Body) -> None:
        if body.role == "call":
            for param, var in zip(body.params, node.inputs, strict=False):
                if param.dtype in INTEGERS:
                    self._inner[param] = self._origin(var)

    def _hand_out(self, visit: Visit, body: Body) -> None:
        if visit.node.op == "compile" and visit.parent is None:
            for inner, var in zip(body.outputs, visit.node.outputs, strict=False):
                if inner in self._inner:
                    self._note(visit, [var], self._inner[inner])

    def _note(self, visit: Visit, variables: list[Var], values: Span | Var | None) -> None:
        for var in variables:
            if visit.parent is not None:
                self._inner[var] = values
            elif isinstance(values, tuple):
                self._keep(var, values)

    def _keep(self, var: Var, span: Span | None) -> None:
        self._outer[var] = span
        if self._are_real:
            var.span = span

    def _kept(self, var: Var) -> Span | None:
        return var.span if self._are_real else self._outer.get(var)

    def _origin(self, var: Var) -> Span | Var | None:
        if var in self._inner:
            return self._inner[var]
        return self._kept(var) or (var if var in self._known else None)

    def _span(self, item: Any) -> Span | None:
        if type(item) is int:
            return item, item
        values = self._origin(item) if isinstance(item, Var) else None
        return self._kept(values) if isinstance(values, Var) else values

    def _of_outputs(self, node: Node, call: Call) -> Span | Var | None:
        source = _selects_from(node, call)
        return self._origin(source) if source else _span_of_outputs(node, call, self._span)

    def _in_range(self, visit: Visit, call: Call) -> bool:
        limits = indexing.limits(visit.node.op, call)
        return all(self._holds(limit, visit.parent is not None) for limit in limits)

    def _holds(self, limit: Limit, in_a_body: bool) -> bool:
        indices = limit.indices
        if isinstance(indices, Var):
            source = self._origin(indices)
            if in_a_body and self._may_measure and isinstance(source, Var):
                self._keep(source, self._kept(source) or measured(self._known[source]))
            span = self._span(indices)
        else:
            span = (indices, indices) if type(indices) is int else _of_numbers(indices)
        return is_within(span, limit)


def is_within(span: Span | None, limit: Limit) -> bool:
    """Return whether indices are known to be in range."""
    return span is not None and limit.low <= span[0] and span[1] < limit.bound


def _of_numbers(numbers: Any) -> Span | None:
    return (int(np.min(numbers)), int(np.max(numbers))) if np.size(numbers) else None


def measured(array: mx.array) -> Span | None:
    """Evaluate integers and return their span, or None if there are none. This makes no copy."""
    found = checks.statistics(array)
    low, high = found.finite_min, found.finite_max
    return None if low is None or high is None else (int(low), int(high))
