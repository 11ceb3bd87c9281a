"""Checks that a capture's graph is safe to replay: known ops, a bounded size, parts that fit."""

import functools
from typing import Any

import mlx.core as mx

from mlxnan.captures.schema import OPTIONS, Contents
from mlxnan.captures.values import one_of, optional, typed
from mlxnan.graph import collectives, trees
from mlxnan.graph.nodes import Body, Graph, Node, Var
from mlxnan.graph.walk import walk
from mlxnan.patch.install import callables
from mlxnan.record import calls
from mlxnan.record.patch import handler_for
from mlxnan.sampling import earlier_draws

# Calls share bodies, so a small file can stand for very many ops.
MOST_OPS = 5_000_000


@functools.cache
def plain_ops() -> frozenset[str]:
    """Return the ops that a capture may call: none uses files, kernel source or other ranks."""
    computing = (calls.op, calls.draw, calls.conversion, calls.iteration)
    names = {name for name, _, _ in callables() if handler_for(name) in computing}
    updates = {f"array.at.{name}" for name in dir(mx.ArrayAt) if not name.startswith("_")}
    received = {collectives.PREFIX + name for name in collectives.NAMES}  # they replay alone
    return frozenset({"array", "random.next_key", *names, *updates, *received})


def check_graph(contents: Contents) -> None:
    """Raise ValueError unless the graphs of a capture hold together."""
    graph = contents.evaluation.graph
    traces = [*contents.earlier, *contents.retraces.values()]
    graphs = [graph, *(Graph(t.frozen.inputs, t.frozen.nodes + t.body.nodes) for t in traces)]
    graphs += earlier_draws.links(graph).values()
    if contents.guilty is not None:
        _require(len(contents.guilty.nodes) == 1)
        _check_order(contents.guilty, [])
        graphs.append(contents.guilty)
    _check_size([node for each in graphs for node in each.nodes])
    for each in graphs:
        _check_inputs(each)
        for node in dict.fromkeys(walk(each.nodes)):
            _check_node(node)
    _check_order(graph, [value.var for value in contents.evaluation.values])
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
    for var, given in graph.inputs.items():
        _require(given.array.dtype == var.dtype)
        for part in given.provenance:
            _require((part.mask.shape, part.mask.dtype) == (given.array.shape, mx.bool_))


def _check_node(node: Node) -> None:
    args, kwargs = typed(node.template, tuple)
    typed(args, tuple)
    _require(all(type(name) is str for name in typed(kwargs, dict)))
    _require(trees.count_holes(node.template) == len(node.inputs))
    _require(bool(node.bodies) == (node.op in OPTIONS and node.op != "opaque"))
    _require(all(trees.count_holes(body.template) == len(body.outputs) for body in node.bodies))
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
    """Check that each value is made somewhere. A rule runs long after its node, so not where."""
    nodes = list(dict.fromkeys(walk(graph.nodes)))
    bodies = [body for node in nodes for body in node.bodies]
    made = {*graph.inputs, *(v for n in nodes for v in n.outputs)}
    made.update(v for b in bodies for v in b.params)
    read = [*wanted, *(v for n in nodes for v in n.inputs), *(v for b in bodies for v in b.outputs)]
    _require(made.issuperset(read), "an op reads a value that nothing makes")
