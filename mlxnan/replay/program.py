"""A piece of a recording as a function, which can run eagerly or under MLX's real compile."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.graph import devices
from mlxnan.graph.construct import Shape, blank
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Call, Graph, Trace, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay.interpreter import Hook, Run, exactly, replay, unchanged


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


def is_unordered(program: Program) -> bool:
    """Does it sum or multiply in a scatter on a GPU, as the gradient of any gather does?"""
    if all(devices.device_name(node.device) == "cpu" for node in walk(program.graph.nodes)):
        return False
    mx.eval(program.arguments)
    labels = {maker.label for maker in Dag(program.eager()).makers.values()}
    return any(x.startswith("Scatter") and x.endswith(("Sum", "Prod")) for x in labels)
