"""Checks a capture that was read: its JSON values, its op names and its graph."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import mlx.core as mx

from mlxnan.captures.schema import Contents
from mlxnan.graph import collectives, trees
from mlxnan.graph.nodes import Body, Graph, Node, Var
from mlxnan.graph.walk import walk
from mlxnan.record import api, calls
from mlxnan.sampling import earlier_draws

T = TypeVar("T")


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, and got {type(value).__name__}")
    return value


def optional(value: Any, kind: type[T]) -> T | None:
    return None if value is None else typed(value, kind)


def several(values: Any, kind: type[T]) -> tuple[T, ...]:
    return tuple(typed(value, kind) for value in typed(values, list))


def count(value: Any, most: int = (1 << 31) - 1) -> int:
    if not 0 <= typed(value, int) <= most:
        raise ValueError(f"{value} is out of range")
    return int(value)


def counts(values: Any) -> tuple[int, ...]:
    return tuple(map(count, typed(values, list)))


def one_of(value: Any, *choices: str) -> Any:
    if typed(value, str) not in choices:
        raise ValueError(f"{value[:40]!r} is none of {', '.join(choices)}")
    return value


class Table(Generic[T]):
    """Entries that others refer to by position. Each is read once, when first needed."""

    def __init__(self, entries: Any, read: Callable[[Any], T]) -> None:
        self._entries, self._read = typed(entries, list), read
        self._done: dict[int, T] = {}
        self._open: set[int] = set()

    def __getitem__(self, position: Any) -> T:
        if count(position, len(self._entries) - 1) not in self._done:
            if position in self._open:
                raise ValueError("an entry contains itself")
            self._open.add(position)
            self._done[position] = self._read(self._entries[position])
        return self._done[position]

    def each(self, positions: Any) -> list[T]:
        return [self[position] for position in typed(positions, list)]

    def get(self, position: Any) -> T | None:
        return None if position is None else self[position]


# The nodes that are no plain op, and the options that each is saved with.
OPTIONS = {
    "grad": ("argnums", "argnames"),
    "value_and_grad": ("argnums", "argnames"),
    "vmap": ("in_axes", "out_axes"),
    "custom_function": ("rules",),
    "compile": ("name", "call", "made_trace"),
    "opaque": ("name",),
    **dict.fromkeys(("vjp", "jvp", "checkpoint", "call"), ()),
}


@functools.cache
def plain_ops() -> frozenset[str]:
    """Nothing that reads or writes a file, builds a kernel from text, or talks to other ranks."""
    computing = (calls.op, calls.draw, calls.conversion, calls.iteration)
    names = {name for name, _, _ in api.callables() if api.handler_for(name) in computing}
    updates = {f"array.at.{name}" for name in dir(mx.ArrayAt) if not name.startswith("_")}
    received = {collectives.PREFIX + name for name in collectives.NAMES}  # they replay alone
    return frozenset({"array", "random.next_key", *names, *updates, *received})


# Calls share bodies, so a small file can stand for very many ops.
MOST_OPS = 5_000_000


def check_graph(contents: Contents) -> None:
    graph = contents.evaluation.graph
    traces = [*contents.earlier, *contents.retraces.values()]
    graphs = [graph, *(Graph(t.frozen.inputs, t.frozen.nodes + t.body.nodes) for t in traces)]
    graphs += earlier_draws.links(graph).values()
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
    for var, held in graph.inputs.items():
        _require(held.array.dtype == var.dtype)
        for part in held.provenance:
            _require((part.mask.shape, part.mask.dtype) == (held.array.shape, mx.bool_))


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
