"""Finds the training steps among a graph's nodes: each gradient of a loss, compiled or not."""

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import mlx.core as mx

from mlxnan.core.weak import WeakKeys
from mlxnan.graph import trees
from mlxnan.graph.nodes import Body, Node, Var
from mlxnan.graph.ops import GRADS, display_name


class Gradient(NamedTuple):
    """One `grad` that a top-level node is or holds, in terms of that node."""

    grad: Node
    key: Hashable  # the same for every step of one model
    loss: int | None  # its position among the node's outputs
    weights: list[int | None]  # for each gradient, the weight's position among the node's inputs


_IN_TRACES: "WeakKeys[Body, list[Gradient]]" = WeakKeys()


def gradients_in(node: Node) -> list[Gradient]:
    """Return the gradients that a node takes. Those inside another transform do not count."""
    if node.op in GRADS:
        weights = _differentiated(node)
        key = tuple(node.inputs[i].shape for i in weights)
        return [Gradient(node, key, 0 if node.op == "value_and_grad" else None, [*weights])]
    if node.trace is not None:
        return gradients_in_trace(node.trace.body, node.trace.name)
    return [Gradient(node, (node.options["name"], 0), 0, [])] if _may_train(node) else []


def _may_train(node: Node) -> bool:
    """Return whether a call that was compiled before the recording gives a loss and new weights.

    Only a trace can tell, and none is made before an alarm.
    """
    if not node.needs_user_python or len(node.outputs) < 2:
        return False
    loss, *state = node.outputs
    shapes = {var.shape for var in node.inputs if var.shape}
    is_loss = loss.shape == () and mx.issubdtype(loss.dtype, mx.floating)
    return is_loss and any(var.shape in shapes for var in state)


def may_be_a_step(node: Node) -> bool:
    """Return False for a node that surely takes no gradient, as nearly all do not."""
    return bool(node.bodies or node.late_trace) and bool(node.outputs)


def gradients_in_trace(body: Body, name: str) -> list[Gradient]:
    """Return the gradients that each call of a compiled function takes."""
    if body in _IN_TRACES:
        return _IN_TRACES[body]
    params = {var: i for i, var in enumerate(body.params)}
    outputs = {var: i for i, var in enumerate(body.outputs)}
    casts, found = casts_among(body.nodes), list[Gradient]()
    for node in body.nodes:
        if node.op in GRADS:
            loss = outputs.get(node.outputs[0]) if node.op == "value_and_grad" else None
            weights = [
                params.get(before_casts(node.inputs[i], casts)) for i in _differentiated(node)
            ]
            found.append(Gradient(node, (name, len(found)), loss, weights))
    return _IN_TRACES.setdefault(body, found)


def casts_among(nodes: list[Node]) -> dict[Var, Var]:
    """Map the result of each cast to its operand, as a float16 copy to its master weight."""
    return {n.outputs[0]: n.inputs[0] for n in nodes if n.inputs and display_name(n) == "astype"}


def before_casts(var: Var, casts: Mapping[Var, Var]) -> Var:
    """Return the array that `var` is a cast of, or else itself."""
    while var in casts:
        var = casts[var]
    return var


def argument_names(grad: Node) -> list[str]:
    """Name each input of a `grad` by its place, as in "argument 0.weight"."""
    args, kwargs = trees.fill(grad.template, itertools.repeat(mx.array(0)))
    return trees.names({f"argument {i}": x for i, x in enumerate(args)} | kwargs)


def _differentiated(node: Node) -> list[int]:
    """Return the positions among a `grad` node's inputs of what it differentiates."""
    (args, kwargs), options = node.template, node.options
    chosen = {*options.get("argnums", ()), *options.get("argnames", ())}
    found, start = list[int](), 0
    for key, argument in (*enumerate(args), *kwargs.items()):
        count = trees.count_holes(argument)
        found += range(start, start + count) if key in chosen else ()
        start += count
    return found
