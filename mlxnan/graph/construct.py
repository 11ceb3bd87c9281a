"""Builds nodes and arrays that the program did not make."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Body, Node, Site, Var

Shape = tuple[int, ...]


def blank(shape: Shape, dtype: mx.Dtype) -> mx.array:
    """Make an array that takes no memory, for where only its shape and dtype matter."""
    stream = mx.cpu if dtype == mx.float64 else None
    return mx.broadcast_to(mx.zeros((), dtype, stream=stream), shape, stream=stream)


def new_node(op: str, inputs: list[Var], outputs: list[Var], like: Node | None = None) -> Node:
    """Make a node whose arguments are only positional arrays."""
    template: Any = (trees.Hole,) * len(inputs), {}
    site, device = (like.site, like.device) if like else (Site(), mx.default_device())
    if any(var.dtype == mx.float64 for var in inputs + outputs):
        device = devices.DEVICES["cpu"]
    return Node(op, template, inputs, site, device, outputs)


def copy_node(source: Var, target: Var) -> Node:
    """Make a node that gives a value a second name, and adds nothing to MLX's graph."""
    return new_node("array.__copy__", [source], [target])


def vjp_node(nodes: list[Node], primals: list[Var], cotangents: dict[Var, Var]) -> Node:
    """Make an `mx.vjp` node over some nodes. Its last outputs are the gradients of the primals."""
    values = list(cotangents)
    outputs = [Var(var.dtype) for var in values + primals]
    node = new_node("vjp", [*primals, *cotangents.values()], outputs, nodes[0])
    node.template = ([trees.Hole] * len(primals), [trees.Hole] * len(values)), {}
    node.bodies = [Body("call", primals, nodes, [trees.Hole] * len(values), values)]
    return node


def with_body(call: Node, nodes: list[Node]) -> Node:
    """Copy a node, with other nodes in its first body."""
    return replace(call, bodies=[replace(call.bodies[0], nodes=nodes), *call.bodies[1:]])
