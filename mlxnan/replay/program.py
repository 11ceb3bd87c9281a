"""A piece of a recording as a function, which can run eagerly or under MLX's real compile."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.graph import devices, trees
from mlxnan.graph.construct import Shape, blank
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Call, Graph, Node, Trace, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay.interpreter import Hook, Run, exactly, replay, unchanged


@dataclass(frozen=True, eq=False)
class Program:
    """A graph with arguments. Its own inputs are constants, which `mx.compile` freezes."""

    graph: Graph
    arguments: dict[Var, mx.array]
    outputs: list[Var]
    traced_at: list[Shape] | None = None  # of the arguments, if the trace was shapeless

    @staticmethod
    def of(trace: Trace, arguments: list[mx.array]) -> "Program":
        """Return the program of a trace, on these arguments."""
        graph = Graph(trace.frozen.inputs, trace.frozen.nodes + trace.body.nodes)
        shapes = [shape for shape, _ in trace.kinds] if trace.shapeless else None
        given = dict(zip(trace.body.params, arguments, strict=True))
        return Program(graph, given, trace.body.outputs, shapes)

    def call(self, arguments: Any, hook: Hook = unchanged) -> list[mx.array]:
        """Return the outputs for other arguments, lazily."""
        given = dict(zip(self.arguments, arguments, strict=True))
        return replay(self.graph, self.outputs, hook, given)

    def eager(self) -> list[mx.array]:
        """Return the outputs of an uncompiled run, lazily."""
        return self.call(self.arguments.values())

    def traced(self, arguments: Any, hook: Hook = unchanged) -> list[mx.array]:
        """Run `call` in a trace of `mx.compile`, keeping the program's own calls compiled.

        MLX inlines a call on the trace's own arguments, so those are no nodes. The others, such as
        the call behind a captured array that is still lazy, enter the trace as fused kernels.
        """

        def nested(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            return hook(visit, call, partial(_run_compiled, run) if visit.node.trace else run)

        return self.call(arguments, nested)

    def compiled(self, function: Any = None) -> list[mx.array]:
        """Return the lazy outputs of `function`, or else of `traced`, under `mx.compile`."""
        # MLX refuses a constant that is the very array of an argument.
        arguments = [mx.stop_gradient(array) for array in self.arguments.values()]
        mx.eval(arguments)
        compiled = mx.compile(function or self.traced, shapeless=self.traced_at is not None)
        with exactly():
            if self.traced_at is not None:
                compiled(self.stand_ins())
            return compiled(arguments)  # type: ignore[no-any-return]

    def stand_ins(self) -> list[mx.array]:
        """Return lazy arguments of the shapes that the program was traced at."""
        arrays = list(self.arguments.values())
        shapes = self.traced_at or [array.shape for array in arrays]
        return [blank(shape, array.dtype) for shape, array in zip(shapes, arrays, strict=True)]


def _run_compiled(run: Run, call: Call) -> list[mx.array]:
    return mx.compile(lambda *arrays: run((arrays, {})))(*call[0])  # type: ignore[no-any-return]


def is_unordered(program: Program) -> bool:
    """Return whether it sums or multiplies in a scatter on a GPU, as a gather's vjp does."""
    if all(devices.device_name(node.device) == "cpu" for node in walk(program.graph.nodes)):
        return False
    mx.eval(program.arguments)
    labels = {maker.label for maker in Dag(program.eager()).makers.values()}
    return any(x.startswith("Scatter") and x.endswith(("Sum", "Prod")) for x in labels)


def compiled_calls(graph: Graph) -> list[Node]:
    """Return the compiled calls that have a trace and are inside no transform."""
    return [node for node in graph.nodes if node.trace is not None]


def compiling(calls: Collection[Node], hooks: dict[Trace | None, Hook] | None = None) -> Hook:
    """Return a hook that gives some calls to MLX's real compile, with `hooks` in their traces."""

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        trace = visit.node.trace
        if trace is None or visit.node not in calls:
            return run(call)
        program = Program.of(trace, trees.arrays(call))
        return program.compiled(partial(program.traced, hook=(hooks or {}).get(trace, unchanged)))

    return hook


def program_of(graph: Graph, call: Node) -> Program:
    """Return one compiled call, on the arguments that an eager replay gives it."""
    assert call.trace is not None
    arguments = replay(graph, call.inputs)
    mx.eval(arguments)
    return Program.of(call.trace, arguments)
