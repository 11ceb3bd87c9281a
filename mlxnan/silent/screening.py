"""Sorts out, without a replay, which ops of a graph need a look at their operands."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan import checks
from mlxnan.graph import indexing, trees
from mlxnan.graph.indexing import Limit
from mlxnan.graph.nodes import Body, Call, Node, Var
from mlxnan.graph.walk import Visit
from mlxnan.silent import spans, swallowers
from mlxnan.silent.liveness import INTEGERS, Live
from mlxnan.silent.spans import Span


class Suspects(NamedTuple):
    """Each with the operands to look at."""

    gathers: dict[Visit, list[Var]]  # whose indices may be out of range
    swallowers: dict[Visit, list[Var]]


class Screen:
    """Takes the top-level nodes in order. `known` has the arrays that they read.

    If those are the program's own, spans stay with their `Var`s for the evaluations to come.
    """

    def __init__(self, known: Mapping[Var, mx.array], are_real: bool) -> None:
        self._known, self._are_real = known, are_real
        self._outer: dict[Var, Span | None] = {}
        # Inside bodies: a span, or the value outside that holds all the values of this one.
        self._inner: dict[Var, Span | Var | None] = {}
        self._may_measure = True

    def suspects(self, top: Live, may_evaluate: bool) -> Suspects:
        """With `may_evaluate`, it measures integers that a body reads, to spare it a replay."""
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
        source = spans.selects_from(node, call)
        return self._origin(source) if source else spans.span(node, call, self._span)

    def _in_range(self, visit: Visit, call: Call) -> bool:
        limits = indexing.limits(visit.node.op, call)
        return all(self._holds(limit, visit.parent is not None) for limit in limits)

    def _holds(self, limit: Limit, in_a_body: bool) -> bool:
        indices = limit.indices
        if isinstance(indices, Var):
            source = self._origin(indices)
            if in_a_body and self._may_measure and isinstance(source, Var):
                self._keep(source, self._kept(source) or _measured(self._known[source]))
            span = self._span(indices)
        else:
            span = (indices, indices) if type(indices) is int else _of_numbers(indices)
        return span is not None and limit.low <= span[0] and span[1] < limit.bound


def _of_numbers(numbers: Any) -> Span | None:
    return (int(np.min(numbers)), int(np.max(numbers))) if np.size(numbers) else None


def _measured(array: mx.array) -> Span | None:
    found = checks.statistics(array)
    low, high = found.finite_min, found.finite_max
    return None if low is None or high is None else (int(low), int(high))
