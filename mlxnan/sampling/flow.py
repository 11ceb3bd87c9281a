"""Follows a fact about values through a graph, in and out of its transforms, with no replay."""

from collections.abc import Callable
from typing import Any

from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.graph.replay import Visit

# From what is known of an op's operands to what is known of its outputs. None is nothing.
Step = Callable[[Visit, list[Any]], Any]


def follow(graph: Graph, known: dict[Var, Any], step: Step) -> None:
    facts = dict(known)

    def run(nodes: list[Node], parent: Visit | None, role: str) -> None:
        for node in nodes:
            visit, operands = Visit(node, parent, role), list(map(facts.get, node.inputs))
            if not node.bodies:
                facts.update(dict.fromkeys(node.outputs, step(visit, operands)))
            for body in node.bodies:
                if body.role == "call":
                    facts.update(zip(body.params, operands, strict=False))
                run(body.nodes, visit, body.role)
            if node.bodies and node.op != "grad":  # which returns no value of its body
                returned = list(map(facts.get, node.bodies[0].outputs))
                facts.update(zip(node.outputs, returned, strict=False))

    run(graph.nodes, None, "call")
