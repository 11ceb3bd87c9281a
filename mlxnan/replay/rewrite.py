"""Copies of a graph with other nodes, which can be diagnosed like any graph."""

from collections.abc import Callable
from dataclasses import replace

from mlxnan.graph import functions
from mlxnan.graph.nodes import Body, Graph, Node, Trace
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import Visit


def per_visit(graph: Graph, edit: Callable[[Visit], Node]) -> Graph:
    """Return a graph with each run of an op edited by itself. It has no traces to compile."""

    def copy(visit: Visit) -> Node:
        if not visit.node.bodies:
            return edit(visit)
        bodies = [
            replace(body, nodes=[copy(Visit(node, visit, body.role)) for node in body.nodes])
            for body in visit.node.bodies
        ]
        return replace(visit.node, bodies=bodies, trace=None)

    return Graph(graph.inputs, [copy(Visit(node)) for node in graph.nodes])


def run_by(node: Node, function: functions.Function) -> Node:
    """Return a node with the same name and site, which is computed by `function`."""
    options = node.options | {"function": function, "name": display_name(node)}
    return replace(node, options=options)


def per_node(graph: Graph, edit: Callable[[Node], list[Node]]) -> Graph:
    """Return a graph with other nodes in place of ops, in traces too, so it can be compiled."""
    return Graph(graph.inputs, _Rewriter(edit).nodes(graph.nodes))


class _Rewriter:
    """Copies only what holds an edit. What calls of one trace shared, their copies share."""

    def __init__(self, edit: Callable[[Node], list[Node]]) -> None:
        self._edit = edit
        self._nodes: dict[Node, list[Node]] = {}
        self._bodies: dict[Body, Body] = {}
        self._traces: dict[Trace, Trace] = {}

    def nodes(self, nodes: list[Node]) -> list[Node]:
        for node in nodes:
            if node not in self._nodes:
                self._nodes[node] = [self._holder(node)] if node.bodies else self._edit(node)
        return [new for node in nodes for new in self._nodes[node]]

    def _holder(self, node: Node) -> Node:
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
