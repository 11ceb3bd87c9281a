"""Tells what each value has of one training step: its forward pass, its gradient, or neither."""

from collections.abc import Iterable

from mlxnan.core.weak import WeakKeys
from mlxnan.graph.nodes import Body, Node, Var
from mlxnan.graph.ops import GRADS, PRODUCTS, display_name
from mlxnan.graph.walk import reads, walk, writes

# Bits. A step's counter has only the first, its loss the first two, and new weights not FORWARD.
STEP, FORWARD, GRADIENT = 1, 2, 4

_IN_TRACES: "WeakKeys[Body, list[int]]" = WeakKeys()


def operands(node: Node) -> list[Var]:
    """Return what a node reads, without the constants of a trace."""
    return reads(node) if node.bodies and node.trace is None else node.inputs


def made_by(node: Node) -> list[Var]:
    """Return what later nodes can read of a node. Values escape a transform, but not a trace."""
    return writes(node) if node.bodies and node.trace is None else node.outputs


def spread(nodes: Iterable[Node], bits: dict[Var, int]) -> dict[Var, int]:
    """Give each value the bits of all that it is made from, and return `bits`."""
    for node in nodes:
        found = 0
        for var in operands(node):
            found |= bits.get(var, 0)
        for var in made_by(node) if found else ():
            bits[var] = bits.get(var, 0) | found
    return bits


def spread_around_gradients(nodes: Iterable[Node], bits: dict[Var, int]) -> dict[Var, int]:
    """Spread bits as `spread` does, but into no gradient, in a compiled call or outside."""
    for node in nodes:
        if node.trace is None:
            spread([node], bits)
            if node.op in GRADS:
                bits |= dict.fromkeys(gradients_among(node, node.outputs), 0)
                # A module keeps these in the place of its weights.
                given = zip(node.bodies[0].params, node.inputs, strict=False)
                bits |= {param: bits.get(var, 0) for param, var in given}
            continue
        body = node.trace.body
        given = zip(body.params, node.inputs, strict=False)
        inner = spread_around_gradients(body.nodes, {p: bits[v] for p, v in given if v in bits})
        for var, output in zip(node.outputs, body.outputs, strict=True):
            bits[var] = bits.get(var, 0) | inner.get(output, 0)
    return bits


def predictions(nodes: list[Node], weights: Iterable[Var]) -> set[Var]:
    """Return what is made by running a model on some weights, as an average of them is not."""
    made = spread(nodes, dict.fromkeys(weights, 1))
    runs = (
        node
        for node in nodes
        if any(var in made for var in operands(node))
        and any(n.site.module or display_name(n) in PRODUCTS for n in walk([node]))
    )
    return set(spread(nodes, {var: 1 for node in runs for var in node.outputs}))


def sources(nodes: list[Node], of: Iterable[Var]) -> set[Var]:
    """Return some values and all that they are made from."""
    found = set(of)
    for node in reversed(nodes):
        if not found.isdisjoint(made_by(node)):
            found.update(operands(node))
    return found


def gradients_among(grad: Node, outputs: list[Var]) -> list[Var]:
    """Return the gradients among the outputs of a `grad` or a `value_and_grad`."""
    returned = len(grad.bodies[0].outputs)
    return (
        outputs[returned:]
        if grad.op == "value_and_grad"
        else outputs[: len(outputs) - returned + 1]
    )


def marks(step: Node, later: Iterable[Node]) -> dict[Var, int]:
    """Return the bits of every value that a step, or a later node, makes of that step."""
    if step.op in GRADS:
        return spread(later, _of_a_grad(step))
    if step.trace is None:
        return spread(later, dict.fromkeys(step.outputs, STEP | FORWARD | GRADIENT))
    return spread(later, dict(zip(step.outputs, _of_a_trace(step.trace.body), strict=True)))


def _of_a_grad(grad: Node) -> dict[Var, int]:
    found = dict.fromkeys(writes(grad), STEP | FORWARD)
    found |= dict.fromkeys(grad.bodies[0].params, STEP)  # its arguments, as new objects
    return found | dict.fromkeys(gradients_among(grad, grad.outputs), STEP | GRADIENT)


def _of_a_trace(body: Body) -> list[int]:
    if body not in _IN_TRACES:
        found: dict[Var, int] = {}
        for node in body.nodes:
            if node.op in GRADS:
                found |= _of_a_grad(node)
            else:
                spread([node], found)
        _IN_TRACES[body] = [STEP | found.get(var, 0) for var in body.outputs]
    return _IN_TRACES[body]
