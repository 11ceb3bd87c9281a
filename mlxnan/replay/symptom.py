"""An evaluation that is healthy when replayed eagerly, though the real run was not."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.graph import trees
from mlxnan.graph.construct import with_body
from mlxnan.graph.nodes import Call, Graph, Node, Trace, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Hook, Run, replay, unchanged
from mlxnan.replay.program import Program


@dataclass(frozen=True, eq=False)
class Symptom:
    graph: Graph
    alarming: dict[Var, Mask]  # the elements that were bad in the real run only

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.trace is not None]

    def is_failure(self, results: list[mx.array]) -> bool:
        """Is it the same failure: a bad value where the real run had one?"""
        pairs = zip(results, self.alarming.values(), strict=True)
        return any(x.shape == mask.shape and (masks.bad(x) & mask).any() for x, mask in pairs)

    def fails(self, graph: Graph) -> bool:
        return self.is_failure(replay(graph, self.alarming))

    def fails_compiling(self, calls: Collection[Node]) -> bool:
        return self.is_failure(replay(self.graph, self.alarming, self.compiling(calls, {})))

    def compiling(self, calls: Collection[Node], hooks: dict[Trace | None, Hook]) -> Hook:
        """A hook that gives some calls to MLX's real compile, with `hooks` inside their traces."""

        def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            trace = visit.node.trace
            if trace is None or visit.node not in calls:
                return run(call)
            program = Program.of(trace, trees.arrays(call))
            return program.compiled(partial(program.traced, hook=hooks.get(trace, unchanged)))

        return hook

    def program(self, call: Node) -> Program:
        """One compiled call, on the arguments that the eager replay gives it."""
        assert call.trace is not None
        arguments = replay(self.graph, call.inputs)
        mx.eval(arguments)
        return Program.of(call.trace, arguments)

    def with_nodes(self, call: Node, nodes: list[Node]) -> Graph:
        """The graph, with other nodes in place of all that one call's program has."""
        assert call.trace is not None
        replaced = [with_body(node, nodes) if node is call else node for node in self.graph.nodes]
        return Graph(call.trace.frozen.inputs | self.graph.inputs, replaced)
