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
from mlxnan.replay.tapped_run import TappedRun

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
            node = vjp_node(
                [node], [inputs[element.position]], {output: self.argument(element.arriving)}
            )
            output = node.outputs[-1]
        nodes = [*self.nodes, node]
        if element.under_grad and element.arriving is None:
            nodes = grad_mode.wrapped(nodes)
        return Program(Graph({}, nodes), self.arguments, [output])


def _again(node: Node, inputs: list[Var]) -> Node:
    """One node may have run many times, so each use of it gets values of its own."""
    return replace(node, inputs=inputs, outputs=[Var(var.dtype) for var in node.outputs])


def alone(element: OpAtIndex) -> Program:
    """Just the op, on its operands."""
    builder = _Builder()
    return builder.finish(element, list(map(builder.argument, trees.arrays(element.call))))


def leading_to(tapped: TappedRun, tap: int, element: OpAtIndex) -> Program | None:
    """The op and the nearest forward ops before it. None if it cannot run by itself."""
    if len(trees.arrays(element.call)) != len(element.node.inputs):
        return None
    if element.derivative and not inside_op.can_run(element):
        return None
    if tapped.taps[tap].batch:
        return alone(element)
    builder, made, left = _Builder(), {}, [_OPS_BEFORE]

    def operands(i: int) -> list[int]:
        ports = [j for j in tapped.by_visit[tapped.taps[i].visit] if _is_operand(tapped, j)]
        return [tapped.parents[j][0] if len(tapped.parents[j]) == 1 else j for j in ports]

    def value(i: int) -> Var:
        source = tapped.taps[i]
        if i not in made:
            node = (
                source.visit.node
                if source.visit and source.is_computed and not source.derivative
                else None
            )
            if (
                node
                and left[0]
                and len(operands(i)) == len(node.inputs)
                and "function" not in node.options
            ):
                left[0] -= 1
                builder.nodes.append(again := _again(node, list(map(value, operands(i)))))
                made[i] = again.outputs[source.position]
            else:
                made[i] = builder.argument(tapped.values[i])
        return made[i]

    return builder.finish(element, list(map(value, operands(tap))))


def _is_operand(tapped: TappedRun, i: int) -> bool:
    return tapped.taps[i].side == "operand" and not tapped.taps[i].derivative
