"""Which of a graph's gathers, swallowers and integer ops an evaluation will really run."""

from collections.abc import Iterable
from typing import NamedTuple

from mlxnan.checks.dtypes import INTEGERS
from mlxnan.core.weak import WeakKeys
from mlxnan.graph import indexing, ops
from mlxnan.graph.collectives import is_collective
from mlxnan.graph.nodes import Body, Node, Var
from mlxnan.silent import swallowers

_Bodies = tuple[tuple[Body, list["Live"]], ...]


class Live(NamedTuple):
    """A node that runs, with those that run in each of its bodies."""

    node: Node
    inside: _Bodies = ()


# For a compiled function's body and the outputs in use: what runs in it, and what that reads.
_Known = dict[tuple[tuple[Var, ...], bool], tuple[list[Live], set[Var]]]
_compiled: WeakKeys[Body, _Known] = WeakKeys()


def behind(nodes: list[Node], wanted: Iterable[Var]) -> list[Live]:
    """Return the live nodes that the wanted values need, in the order that they ran."""
    return _walk(nodes, set(wanted), False)


def _walk(nodes: list[Node], needed: set[Var], differentiated: bool) -> list[Live]:
    """Return the live nodes, and leave in `needed` what they read from outside."""
    found = []
    for node in reversed(nodes):
        if node.bodies:
            if inside := _enter(node, needed, differentiated):
                found.append(Live(node, inside))
        elif not needed.isdisjoint(node.outputs):
            needed.difference_update(node.outputs)
            needed.update(node.inputs[1:] if node.op in ops.READ_ONLY_A_SHAPE else node.inputs)
            if _matters(node):
                found.append(Live(node))
    return found[::-1]


def _matters(node: Node) -> bool:
    may_swallow = node.op in swallowers.OF_FLOATS or node.op == ops.ATTENTION
    has_integers = node.outputs[0].dtype in INTEGERS or indexing.has_indices(node)
    return has_integers or may_swallow or is_collective(node)


def _enter(node: Node, needed: set[Var], differentiated: bool) -> _Bodies:
    first = node.bodies[0]
    used = [i for i, var in enumerate(node.outputs) if var in needed]
    needed.difference_update(node.outputs)
    outputs = [first.outputs[i] for i in used if i < len(first.outputs)]
    if used and node.op in ops.DIFFERENTIATE and (node.op == "grad" or len(outputs) < len(used)):
        differentiated = True
        outputs += first.outputs[:1] if node.op == "value_and_grad" else first.outputs
        needed.update(node.inputs[len(first.params) :])  # the tangents or cotangents
    inside = []
    # A later call, as of a checkpoint in the backward pass, repeats the first.
    for rule in reversed(node.bodies[1:]) if used else ():
        if rule.role == "vmap" or (differentiated and rule.role != "call"):
            needed.update(rule.outputs, node.inputs)
            inside.append((rule, _walk(rule.nodes, needed, differentiated)))
    if node.op == "compile":
        inside.append((first, _in_compiled(first, outputs, needed, differentiated)))
    else:
        needed.update(outputs)
        inside.append((first, _walk(first.nodes, needed, differentiated)))
    passed = [var for param, var in zip(first.params, node.inputs, strict=False) if param in needed]
    needed.difference_update(first.params)
    needed.update(passed)
    return tuple(part for part in reversed(inside) if part[1])


def _in_compiled(
    body: Body, outputs: list[Var], needed: set[Var], differentiated: bool
) -> list[Live]:
    known, key = _compiled.setdefault(body, {}), (tuple(outputs), differentiated)
    if key not in known:
        reads = set(outputs)
        known[key] = _walk(body.nodes, reads, differentiated), reads
    needed.update(known[key][1])
    return known[key][0]
