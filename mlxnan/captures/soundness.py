"""Is a graph that was read one that could have been recorded? Raises `ValueError` if not."""

import functools
from typing import Any

import mlx.core as mx

from mlxnan.captures.checking import one_of, optional, typed
from mlxnan.captures.contents import Contents
from mlxnan.captures.vocabulary import OPTIONS
from mlxnan.graph import trees
from mlxnan.graph.nodes import Body, Graph, Node, Var, walk
from mlxnan.sampling import earlier

# Calls share bodies, so a small file can stand for very many ops.
MOST_OPS = 5_000_000


def check(contents: Contents) -> None:
    graph = contents.window.graph
    traces = [*contents.earlier, *contents.retraces.values()]
    graphs = [graph, *(Graph(t.frozen.inputs, t.frozen.nodes + t.body.nodes) for t in traces)]
    graphs += earlier.links(graph).values()
    _check_size([node for each in graphs for node in each.nodes])
    for each in graphs:
        _check_inputs(each)
        for node in dict.fromkeys(walk(each.nodes)):
            _check_node(node)
    _check_order(graph, [value.var for value in contents.window.values])
    if contents.witness is not None:
        _require(len(contents.witness.operands) == len(contents.witness.port.nodes[0].inputs))
    optional(contents.report["when"], str)
    _require({"mlx", "device", "platform"} <= contents.versions.keys())


def _require(holds: Any, what: str = "its parts do not fit together") -> None:
    if not holds:
        raise ValueError(what)


def _check_size(nodes: list[Node]) -> None:
    @functools.cache
    def in_body(body: Body) -> int:
        return size(body.nodes)

    def size(some: list[Node]) -> int:
        return sum(1 + sum(map(in_body, node.bodies)) for node in some)

    _require(size(nodes) <= MOST_OPS, f"it has more than {MOST_OPS:,} ops")


def _check_inputs(graph: Graph) -> None:
    for var, held in graph.inputs.items():
        _require(held.array.dtype == var.dtype)
        for mark in held.marks:
            _require((mark.mask.shape, mark.mask.dtype) == (held.array.shape, mx.bool_))


def _holes(template: Any) -> int:
    return sum(leaf is trees.Hole for leaf in trees.leaves(template))


def _check_node(node: Node) -> None:
    args, kwargs = typed(node.template, tuple)
    typed(args, tuple)
    _require(all(type(name) is str for name in typed(kwargs, dict)))
    _require(_holes(node.template) == len(node.inputs))
    _require(bool(node.bodies) == (node.op in OPTIONS and node.op != "opaque"))
    _require(all(_holes(body.template) == len(body.outputs) for body in node.bodies))
    _require(node.options.keys() >= set(OPTIONS.get(node.op, ())))
    _require((node.op == "compile") == (node.trace is not None))
    if node.op == "custom_function":
        for rule in typed(node.options["rules"], tuple):
            one_of(rule, "vjp", "jvp", "vmap")
    if "name" in node.options:
        typed(node.options["name"], str)
    if node.trace is not None:
        optional(node.options["call"], int)
        _require(node.bodies == [node.trace.body])
        _require(len(node.inputs) == len(node.trace.kinds) == len(node.trace.body.params))
        _require(len(node.outputs) == len(node.trace.output_names) == len(node.trace.body.outputs))


def _check_order(graph: Graph, wanted: list[Var]) -> None:
    """A rule runs long after its node, so this only asks that each value is made somewhere."""
    nodes = list(dict.fromkeys(walk(graph.nodes)))
    bodies = [body for node in nodes for body in node.bodies]
    made = {
        *graph.inputs,
        *(v for n in nodes for v in n.outputs),
        *(v for b in bodies for v in b.params),
    }
    read = [*wanted, *(v for n in nodes for v in n.inputs), *(v for b in bodies for v in b.outputs)]
    _require(made.issuperset(read), "an op reads a value that nothing makes")
