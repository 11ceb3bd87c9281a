"""Keeps ops that were cut out of a gradient transform on the kernels that they had inside it.

On a GPU, attention is one fused kernel with float32 sums, except while MLX traces for a
gradient. Then it is composed of plain ops in the operands' dtype, and can overflow.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import mlx.core as mx

from mlxnan.graph.construct import new_node, vjp_node
from mlxnan.graph.nodes import Node, Var
from mlxnan.graph.ops import DIFFER_UNDER_GRAD, DIFFERENTIATE
from mlxnan.graph.walk import Visit, walk

T = TypeVar("T")


def matters(visit: Visit) -> bool:
    """Return whether an op ran inside a gradient transform, and has another kernel outside."""
    is_inside = any(outer.node.op in DIFFERENTIATE for outer in visit.ancestry()[1:])
    return is_inside and _differs(visit.node)


def _differs(node: Node) -> bool:
    return node.op in DIFFER_UNDER_GRAD and node.device != mx.Device(mx.cpu)


def call(function: Callable[[], T]) -> T:
    """Call `function` while MLX traces for a gradient, but differentiate none of its ops."""
    results: list[T] = []

    def traced(unrelated: mx.array) -> mx.array:
        results.append(function())
        return unrelated

    mx.vjp(traced, [mx.array(0.0)], [mx.array(0.0)])
    return results[0]


def wrapped(nodes: list[Node]) -> list[Node]:
    """Return nodes that run the given ones as `call` does, or the same if that changes nothing."""
    if not any(map(_differs, walk(nodes))):
        return nodes
    unrelated = Var(mx.float32)
    zero = replace(new_node("zeros", [], [unrelated], nodes[0]), template=(((),), {}))
    return [zero, vjp_node(nodes, [unrelated], {unrelated: unrelated})]
