"""Cuts some units out as a program of their own, and puts what it computed back into the whole."""

from collections.abc import Collection
from functools import reduce
from typing import NamedTuple

import mlx.core as mx

from mlxnan.fusion.units import Gradient, Unit, Units
from mlxnan.graph import ops
from mlxnan.graph.construct import copy_node, new_node, vjp_node, with_body
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Graph, Input, Node, Var
from mlxnan.replay import grad_mode
from mlxnan.replay.program import Program
from mlxnan.replay.taps import gradient_hook


class Port(NamedTuple):
    """What one output of a region is in the whole program."""

    var: Var
    unit: Unit  # that computes it
    backward: bool = False  # it is the gradient that the region sends to `var`
    gradient: Gradient | None = None


class Region:
    """Some units as a program on eager values. Compiled, it has the kernels of the whole.

    That holds because each value that the rest still reads leaves through a barrier, which ends
    a kernel just as the real reader did.
    """

    def __init__(self, whole: Units, kept: Collection[Unit]) -> None:
        self.whole, self.kept = whole, set(kept)
        self.ports: list[Port] = []
        self._nodes: list[Node] = []
        self._constants: dict[Var, Input] = {}
        self._arguments: dict[Var, mx.array] = {}
        self._shapes: list[tuple[int, ...]] = []
        self._defined: set[Var] = set()
        self._outputs: list[Var] = []
        dropped = [unit for unit in whole.live if unit not in self.kept]
        self._read_outside = {whole.origin_of(var) for unit in dropped for var in unit.reads}
        self._returned = {whole.origin_of(var) for var in whole.program.outputs}
        for item in whole.items:
            if isinstance(item, Gradient):
                self._add_gradient(item)
            elif item in self.kept:
                self._add([item], [item.node])
        shapes = self._shapes if whole.traced_values else None
        graph = Graph(self._constants, self._nodes)
        self.program = Program(graph, self._arguments, self._outputs, shapes)

    def _need(self, var: Var) -> None:
        if var in self._defined:
            return
        constant = self.whole.program.graph.inputs.get(var)
        if var in self.whole.same_as:
            self._need(self.whole.same_as[var])
            self._nodes.append(copy_node(self.whole.same_as[var], var))
        elif constant is not None and constant.array.size == 1:
            self._constants[var] = constant  # MLX prints these into the kernel
        elif var in self.whole.captured:
            mx.eval(self.whole.values[var])
            self._constants[var] = Input(self.whole.values[var], "given")
        else:
            self._take(var, self.whole.values[var], like=var)
        self._defined.add(var)

    def _take(self, var: Var, array: mx.array, like: Var) -> None:
        self._arguments[var] = array
        self._shapes.append((self.whole.traced_values or self.whole.values)[like].shape)

    def _add(self, units: list[Unit], nodes: list[Node]) -> None:
        written = {var for unit in units for var in unit.writes}
        for var in [var for unit in units for var in unit.reads if var not in written]:
            self._need(var)
        self._nodes += nodes
        self._defined |= written
        for unit in units:
            for var in unit.writes:
                self._offer(Port(var, unit), var)

    def _offer(self, port: Port, var: Var) -> None:
        if port.backward or port.var in self._read_outside:
            self._nodes.append(new_node("contiguous", [var], [Var(var.dtype)], port.unit.node))
            var = self._nodes[-1].outputs[0]
        elif port.var not in self._returned:
            return
        self.ports.append(port)
        self._outputs.append(var)

    def _add_gradient(self, gradient: Gradient) -> None:
        units = [unit for unit in gradient.units if unit in self.kept]
        written = [var for unit in units for var in unit.writes]
        senders: dict[Var, Unit] = {}
        for unit in units:
            for var in unit.reads:
                if (unit.node, var) in self.whole.cotangents and var not in written:
                    senders.setdefault(var, unit)
        arriving = {var: self._cotangent(gradient, var) for var in written if senders}
        cotangents = {var: cotangent for var, cotangent in arriving.items() if cotangent}
        if not cotangents:
            self._add(units, grad_mode.wrapped([unit.node for unit in units]))
            return
        vjp = vjp_node([unit.node for unit in units], list(senders), cotangents)
        self._add(units, [vjp])
        for (var, unit), sent in zip(senders.items(), vjp.outputs[-len(senders) :], strict=True):
            if var in gradient.results and not self._sent_from_outside(gradient, var):
                result = gradient.results[var]  # the region has all of this gradient
                self._nodes.append(copy_node(sent, result))
                self._defined.add(result)
                self._offer(Port(result, unit, gradient=gradient), result)
            else:
                self._offer(Port(var, unit, True, gradient), sent)

    def _sent_from_outside(self, gradient: Gradient, var: Var) -> list[mx.array]:
        readers = [
            u for u in self.whole.readers[var] if u.gradient is gradient and u not in self.kept
        ]
        edges = [(unit.node, var) for unit in reversed(readers)]
        return [self.whole.cotangents[edge] for edge in edges if edge in self.whole.cotangents]

    def _cotangent(self, gradient: Gradient, var: Var) -> Var | None:
        """Return a new input for the gradient that comes to `var` from outside, if any does."""
        cotangent = Var(var.dtype)
        if var is gradient.loss:
            self._constants[cotangent] = Input(mx.array(1.0, var.dtype), "data")
        elif parts := self._sent_from_outside(gradient, var):
            self._take(cotangent, reduce(mx.add, parts), like=var)
        else:
            return None
        return cotangent

    def spliced(self, graph: Graph, call: Node, wrong: dict[int, mx.array]) -> Graph:
        """Return the graph with other arrays at some ports of this region of `call`."""
        assert call.trace is not None
        edits = {self.ports[i]: array for i, array in wrong.items()}
        nodes = []
        for item in self.whole.items:
            if isinstance(item, Unit):
                nodes += self._edited(item, edits)
                continue
            inner = [node for unit in item.units for node in self._edited(unit, edits)]
            nodes.append(with_body(item.node, inner))
        replaced = [with_body(node, nodes) if node is call else node for node in graph.nodes]
        return Graph(call.trace.frozen.inputs | graph.inputs, replaced)

    def _edited(self, unit: Unit, edits: dict[Port, mx.array]) -> list[Node]:
        before, after = [], []
        for port, array in edits.items() if unit in self.kept else ():
            if port.gradient is None:
                if port.unit is unit:
                    after.append(_edit(unit, port.var, _with_value(array)))
                continue
            results = {result: param for param, result in port.gradient.results.items()}
            var = port.var if port.backward else results[port.var]
            if unit.gradient is port.gradient and var in unit.reads:
                # One reader sends the region's whole gradient, and the others none.
                sent, saved = array if port.unit is unit else mx.zeros_like(array), Var(var.dtype)
                before += [copy_node(var, saved), _edit(unit, var, _with_gradient(sent))]
                after.append(copy_node(saved, var))
        return [*before, unit.node, *after]


def _edit(unit: Unit, var: Var, function: Function) -> Node:
    """Return a node with the unit's name and site, so that its NaN is born at that line."""
    node = new_node("edit", [var], [var], unit.node)
    node.options = {"function": function, "name": ops.display_name(unit.node)}
    return node


def _with_value(value: mx.array) -> Function:
    replaced = mx.custom_function(lambda x: value)
    replaced.vjp(lambda primal, cotangent, output: cotangent.astype(primal.dtype))
    return replaced  # type: ignore[no-any-return]


def _with_gradient(gradient: mx.array) -> Function:
    return lambda x: gradient_hook(x, lambda cotangent: gradient)
