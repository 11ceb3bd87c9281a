"""The few ops that lead to an origin, as a program of their own."""

from dataclasses import replace

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.construct import vjp_node
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.origin import inside_op
from mlxnan.replay import grad_mode
from mlxnan.replay.one_op import OpAtIndex
from mlxnan.replay.program import Program
from mlxnan.replay.tapped_run import TappedRun, operands

_OPS_BEFORE = 4


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.arguments: dict[Var, mx.array] = {}

    def argument(self, array: mx.array) -> Var:
        var = Var(array.dtype)
        self.arguments[var] = array
        return var

    def finish(self, element: OpAtIndex, inputs: list[Var]) -> Program:
        node = _again(element.node, inputs)
        output = node.outputs[element.position if element.arriving is None else 0]
        if element.arriving is not None:
            cotangents = {output: self.argument(element.arriving)}
            node = vjp_node([node], [inputs[element.position]], cotangents)
            output = node.outputs[-1]
        nodes = [*self.nodes, node]
        if element.under_grad and element.arriving is None:
            nodes = grad_mode.wrapped(nodes)
        return Program(Graph({}, nodes), self.arguments, [output])


def _again(node: Node, inputs: list[Var]) -> Node:
    """Copy a node with new outputs, since one node may have run many times."""
    return replace(node, inputs=inputs, outputs=[Var(var.dtype) for var in node.outputs])


def alone(element: OpAtIndex) -> Program:
    """Return the program of just the op, on its operands."""
    builder = _Builder()
    return builder.finish(element, list(map(builder.argument, trees.arrays(element.call))))


def leading_to(tapped: TappedRun, tap: int, element: OpAtIndex) -> Program | None:
    """Return the op and the nearest forward ops before it. None if it cannot run by itself."""
    if len(trees.arrays(element.call)) != len(element.node.inputs):
        return None
    if element.derivative and not inside_op.can_run(element):
        return None
    if tapped.taps[tap].batch:
        return alone(element)
    builder, made, ops_left = _Builder(), {}, _OPS_BEFORE

    def sources(i: int) -> list[int]:
        given = operands(tapped, i)
        return [tapped.parents[j][0] if len(tapped.parents[j]) == 1 else j for j in given]

    def value(i: int) -> Var:
        nonlocal ops_left
        if i not in made:
            own = tapped.taps[i]
            node = own.visit.node if own.visit and own.is_computed and not own.derivative else None
            is_complete = node is not None and len(sources(i)) == len(node.inputs)
            if node and ops_left and is_complete and "function" not in node.options:
                ops_left -= 1
                builder.nodes.append(again := _again(node, list(map(value, sources(i)))))
                made[i] = again.outputs[own.position]
            else:
                made[i] = builder.argument(tapped.values[i])
        return made[i]

    return builder.finish(element, list(map(value, sources(tap))))
