"""Cuts units out of a compiled function as a program, and puts what that computed back.

A unit is an op, or a whole transform. Only a plain gradient is opened up: its ops are units, each
standing for its own forward and backward pass.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import mlx.core as mx

from mlxnan.graph import ops, trees
from mlxnan.graph.construct import copy_node, new_node, vjp_node, with_body
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Graph, Input, Node, Var
from mlxnan.graph.walk import Visit, reads, writes
from mlxnan.replay import grad_mode
from mlxnan.replay.interpreter import Interpreter, unchanged
from mlxnan.replay.program import Program
from mlxnan.replay.taps import gradient_hook

Cotangents = dict[tuple[Node, Var], mx.array]  # the gradient that a unit sends to a value


@dataclass(eq=False)
class Gradient:
    """A `grad` or `value_and_grad` node that is opened up."""

    node: Node
    loss: Var
    results: dict[Var, Var]  # for each differentiated param, the node's output for its gradient
    units: list["Unit"] = field(default_factory=list)


class Unit:
    """The smallest piece that the shrinker keeps or drops."""

    def __init__(self, node: Node, gradient: Gradient | None) -> None:
        self.node, self.gradient = node, gradient
        self.reads, self.writes = reads(node), writes(node)


class Port(NamedTuple):
    """What one output of a region is in the whole program."""

    var: Var
    unit: Unit  # that computes it
    backward: bool = False  # it is the gradient that the region sends to `var`
    gradient: Gradient | None = None


class Units:
    """Runs the program eagerly, to know what flows along every edge, in both directions."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.units: list[Unit] = []
        self.items: list[Unit | Gradient] = []
        self.same_as: dict[Var, Var] = {}  # names for a value, across the edge of a gradient
        for node in program.graph.nodes:
            self._add(node)
        self.readers: dict[Var, list[Unit]] = defaultdict(list)
        for unit in self.units:
            for var in unit.reads:
                self.readers[var].append(unit)
        self.cotangents: Cotangents = {}
        self.values = self._run(list(program.arguments.values()), self.cotangents)
        self.traced_values = self._run(program.stand_ins(), {}) if program.traced_at else None
        self.live = self._live()
        self.captured = self._captured()

    def origin_of(self, var: Var) -> Var:
        """Return a value's first name, from before it crossed the edge of a gradient."""
        while var in self.same_as:
            var = self.same_as[var]
        return var

    def _add(self, node: Node) -> None:
        if node.op not in ops.GRADS:
            self.units.append(Unit(node, None))
            self.items.append(self.units[-1])
            return
        body = node.bodies[0]
        self.same_as.update(zip(body.params, node.inputs, strict=True))
        values = len(body.outputs) if node.op == "value_and_grad" else 0
        self.same_as.update(zip(node.outputs[:values], body.outputs, strict=False))
        results = dict(zip(_differentiated(node), node.outputs[values:], strict=True))
        gradient = Gradient(node, body.outputs[0], results)
        gradient.units = [Unit(inner, gradient) for inner in body.nodes]
        self.units += gradient.units
        self.items.append(gradient)

    def _run(self, arguments: list[mx.array], cotangents: Cotangents) -> dict[Var, mx.array]:
        values = {var: held.array for var, held in self.program.graph.inputs.items()}
        values.update(zip(self.program.arguments, arguments, strict=True))
        inner = {unit.node: unit for unit in self.units if unit.gradient}
        _CotangentRecorder(values, inner, cotangents).run(self.program.graph.nodes)
        return values

    def _live(self) -> list[Unit]:
        """Return the units that the outputs depend on."""
        needed, live = {self.origin_of(var) for var in self.program.outputs}, []
        for item in reversed(self.items):
            if isinstance(item, Gradient) and not needed.isdisjoint(item.results.values()):
                needed.add(self.origin_of(item.loss))
            for unit in reversed(item.units) if isinstance(item, Gradient) else [item]:
                if not needed.isdisjoint(unit.writes):
                    live.append(unit)
                    needed.update(map(self.origin_of, unit.reads))
        return live[::-1]

    def _captured(self) -> set[Var]:
        """Return the values that lead to a compiled call. As arguments, MLX would inline it."""
        captured: set[Var] = set()
        for unit in reversed(self.units):
            if unit.node.trace is not None or not captured.isdisjoint(unit.writes):
                captured.update(map(self.origin_of, unit.reads))
        return captured


def _differentiated(node: Node) -> list[Var]:
    args, kwargs = trees.fill(node.template, node.bodies[0].params)
    chosen = [args[i] for i in node.options["argnums"]]
    chosen += [value for name, value in kwargs.items() if name in node.options["argnames"]]
    return [leaf for leaf in trees.leaves(chosen) if isinstance(leaf, Var)]


class _CotangentRecorder(Interpreter):
    """Gives each unit of a gradient its own identity on what it reads, to see its gradients."""

    def __init__(
        self, values: dict[Var, mx.array], units: dict[Node, Unit], cotangents: Cotangents
    ) -> None:
        super().__init__(values, unchanged)
        self._units, self._cotangents = units, cotangents

    def run(self, nodes: list[Node], parent: Visit | None = None, role: str = "call") -> None:
        for node in nodes:
            read = self._units[node].reads if node in self._units else []
            shared = {var: self.values[var] for var in read}
            self.values.update({var: self._hooked(node, var, x) for var, x in shared.items()})
            super().run([node], parent, role)
            self.values.update(shared)

    def _hooked(self, node: Node, var: Var, array: mx.array) -> mx.array:
        cotangents = self._cotangents

        def note(cotangent: mx.array) -> mx.array:
            cotangents[node, var] = cotangent
            return cotangent

        return gradient_hook(array, note)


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
