"""The random draws of a graph, and the same graph with other keys."""

import random
from dataclasses import replace

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.nodes import Body, Graph, Node, Trace, Var, walk
from mlxnan.graph.program import new_node

_MAKE_KEYS = ("random.key", "random.split", "random.next_key")


def is_draw(node: Node) -> bool:
    """Does it turn a key into noise?"""
    is_random = node.op.startswith("random.") and node.op not in _MAKE_KEYS
    return is_random and any(var.dtype == mx.uint32 for var in node.inputs)


def draws(graph: Graph) -> list[Node]:
    """In the order they ran. One in a compiled function is listed once, however often called."""
    return list(dict.fromkeys(filter(is_draw, walk(graph.nodes))))


def key_position(draw: Node) -> int:
    """Among the draw's inputs. By position, no array can follow the key."""
    args, kwargs = trees.fill(draw.template, range(len(draw.inputs)))
    if kwargs.get("key") is not None:
        return int(kwargs["key"])
    return trees.leaves(draw.template[0]).count(trees.Hole) - 1


def salt(seed: int) -> int:
    """What a seed flips in each word of a key. Never 0, and small enough for any MLX to take."""
    return random.Random(f"mlxnan {seed}").randrange(1, 1 << 31)


def reseeded(graph: Graph, seed: int) -> Graph:
    """The graph with other noise, eager or compiled. It has the same inputs and values.

    Each key is changed just before its draw. That reaches frozen and explicit keys too, and draws
    that shared a key still do.
    """
    return Graph(graph.inputs, _Reseeder(salt(seed)).nodes(graph.nodes))


class _Reseeder:
    """Copies only what holds a draw. What calls of one trace shared, their copies share."""

    def __init__(self, salt: int) -> None:
        self._salt = salt
        self._nodes: dict[Node, list[Node]] = {}
        self._bodies: dict[Body, Body] = {}
        self._traces: dict[Trace, Trace] = {}

    def nodes(self, nodes: list[Node]) -> list[Node]:
        for node in nodes:
            if node not in self._nodes:
                self._nodes[node] = self._draw(node) if is_draw(node) else [self._other(node)]
        return [new for node in nodes for new in self._nodes[node]]

    def _draw(self, node: Node) -> list[Node]:
        inputs, at, key = list(node.inputs), key_position(node), Var(mx.uint32)
        flip = new_node("bitwise_xor", [inputs[at]], [key], node)
        flip.template = (trees.Hole, self._salt), {}
        inputs[at] = key
        return [flip, replace(node, inputs=inputs)]

    def _other(self, node: Node) -> Node:
        bodies = list(map(self._body, node.bodies))
        trace = node.trace and self._trace(node.trace)
        if bodies == node.bodies and trace is node.trace:
            return node
        return replace(node, bodies=bodies, trace=trace)

    def _body(self, body: Body) -> Body:
        if body not in self._bodies:
            nodes = self.nodes(body.nodes)
            self._bodies[body] = body if nodes == body.nodes else replace(body, nodes=nodes)
        return self._bodies[body]

    def _trace(self, trace: Trace) -> Trace:
        if trace not in self._traces:
            body, frozen = self._body(trace.body), self.nodes(trace.frozen.nodes)
            self._traces[trace] = trace
            if body is not trace.body or frozen != trace.frozen.nodes:
                # A fresh trace would lack our nodes, and that would pass for a frozen branch.
                graph = Graph(trace.frozen.inputs, frozen)
                self._traces[trace] = replace(trace, body=body, frozen=graph, again=None)
        return self._traces[trace]
