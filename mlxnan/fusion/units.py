"""A compiled function as a flat list of units that can be cut apart, and its eager values.

A unit is an op, or a whole transform. Only a plain gradient is opened up: its ops are units, each
standing for its own forward and backward pass.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.nodes import Node, Var
from mlxnan.graph.ops import GRADS
from mlxnan.graph.walk import Visit, reads, writes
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


@dataclass(eq=False)
class Unit:
    """The smallest piece that the shrinker keeps or drops."""

    node: Node
    gradient: Gradient | None
    reads: list[Var]
    writes: list[Var]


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
        if node.op not in GRADS:
            self.units.append(Unit(node, None, reads(node), writes(node)))
            self.items.append(self.units[-1])
            return
        body = node.bodies[0]
        self.same_as.update(zip(body.params, node.inputs, strict=True))
        values = len(body.outputs) if node.op == "value_and_grad" else 0
        self.same_as.update(zip(node.outputs[:values], body.outputs, strict=False))
        results = dict(zip(_differentiated(node), node.outputs[values:], strict=True))
        gradient = Gradient(node, body.outputs[0], results)
        gradient.units = [
            Unit(inner, gradient, reads(inner), writes(inner)) for inner in body.nodes
        ]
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
