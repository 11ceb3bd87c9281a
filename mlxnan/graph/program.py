"""A piece of a recording as a function, which can run eagerly or under MLX's real compile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.graph import spelling, trees
from mlxnan.graph.nodes import Body, Call, Graph, Node, Site, Trace, Var
from mlxnan.graph.replay import Hook, Run, Visit, exactly, replay, unchanged

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """The graph's own inputs are constants, which `mx.compile` freezes into its kernels."""

    graph: Graph
    arguments: dict[Var, mx.array]
    outputs: list[Var]
    traced_at: list[Shape] | None = None  # of the arguments, if the trace was shapeless

    @staticmethod
    def of(trace: Trace, arguments: list[mx.array]) -> "Program":
        graph = Graph(trace.frozen.inputs, trace.frozen.nodes + trace.body.nodes)
        shapes = [shape for shape, _ in trace.kinds] if trace.shapeless else None
        given = dict(zip(trace.body.params, arguments, strict=True))
        return Program(graph, given, trace.body.outputs, shapes)

    def call(self, arguments: Any, hook: Hook = unchanged) -> list[mx.array]:
        given = dict(zip(self.arguments, arguments, strict=True))
        return replay(self.graph, self.outputs, hook, given)

    def eager(self) -> list[mx.array]:
        return self.call(self.arguments.values())

    def traced(self, arguments: Any, hook: Hook = unchanged) -> list[mx.array]:
        """`call` for a trace of `mx.compile`, in which the program's compiled calls stay compiled.

        MLX inlines a call on the trace's own arguments, so those are no nodes. The others, such as
        the call behind a captured array that is still lazy, enter the trace as fused kernels.
        """

        def compiling(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            return hook(visit, call, partial(_run_compiled, run) if visit.node.trace else run)

        return self.call(arguments, compiling)

    def compiled(self, function: Any = None) -> list[mx.array]:
        """Lazy, so no kernel is built yet. `function` is compiled in place of `traced`."""
        # MLX refuses a constant that is the very array of an argument.
        arguments = [mx.stop_gradient(array) for array in self.arguments.values()]
        mx.eval(arguments)
        compiled = mx.compile(function or self.traced, shapeless=self.traced_at is not None)
        with exactly():
            if self.traced_at is not None:
                compiled(self.stand_ins())
            return compiled(arguments)  # type: ignore[no-any-return]

    def stand_ins(self) -> list[mx.array]:
        """Lazy arguments of the shapes that the program was traced at."""
        arrays = list(self.arguments.values())
        shapes = self.traced_at or [array.shape for array in arrays]
        return [blank(shape, array.dtype) for shape, array in zip(shapes, arrays, strict=True)]


def _run_compiled(run: Run, call: Call) -> list[mx.array]:
    return mx.compile(lambda *arrays: run((arrays, {})))(*call[0])  # type: ignore[no-any-return]


def blank(shape: Shape, dtype: mx.Dtype) -> mx.array:
    """An array that takes no memory, for where only its shape and dtype matter."""
    stream = mx.cpu if dtype == mx.float64 else None
    return mx.broadcast_to(mx.zeros((), dtype, stream=stream), shape, stream=stream)


def new_node(op: str, inputs: list[Var], outputs: list[Var], like: Node | None = None) -> Node:
    """A node that the program did not make, with only positional arrays for arguments."""
    template: Any = (trees.Hole,) * len(inputs), {}
    site, device = (like.site, like.device) if like else (Site(), mx.default_device())
    if any(var.dtype == mx.float64 for var in inputs + outputs):
        device = spelling.DEVICES["cpu"]
    return Node(op, template, inputs, site, device, outputs)


def copy_node(source: Var, target: Var) -> Node:
    """Gives a value a second name, and adds nothing to MLX's graph."""
    return new_node("array.__copy__", [source], [target])


def vjp_node(nodes: list[Node], primals: list[Var], cotangents: dict[Var, Var]) -> Node:
    """`mx.vjp` over some nodes. Its last outputs are the gradients of the primals."""
    values = list(cotangents)
    outputs = [Var(var.dtype) for var in values + primals]
    node = new_node("vjp", [*primals, *cotangents.values()], outputs, nodes[0])
    node.template = ([trees.Hole] * len(primals), [trees.Hole] * len(values)), {}
    node.bodies = [Body("call", primals, nodes, [trees.Hole] * len(values), values)]
    return node


def with_body(call: Node, nodes: list[Node]) -> Node:
    """A copy of a node whose first body has other nodes."""
    return replace(call, bodies=[replace(call.bodies[0], nodes=nodes), *call.bodies[1:]])


def writes(node: Node) -> list[Var]:
    """Every value that a node makes, inside its bodies too."""
    inner = [var for body in node.bodies for var in body.params]
    inner += [var for body in node.bodies for child in body.nodes for var in writes(child)]
    return inner + node.outputs


def reads(node: Node) -> list[Var]:
    """Every value that a node takes from outside, by argument or by closure."""
    own = set(writes(node))
    return list(dict.fromkeys(var for var in _mentions(node) if var not in own))


def _mentions(node: Node) -> Iterator[Var]:
    yield from node.inputs
    for body in node.bodies:
        for child in body.nodes:
            yield from _mentions(child)
        yield from body.outputs
