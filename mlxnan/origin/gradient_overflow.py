"""Finds the overflows that a smaller loss scale would avoid, and the ops that apply a gradient."""

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Masks
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.graph.walk import reads, walk
from mlxnan.replay.tapped_run import TappedRun, op_name

_SMALLEST_SCALE = 16
_LAST_STEPS = ("multiply", "divide", "astype", "mean", "sum", "reshape", "array")  # of a loss
_MEASURES = ("add", "astype", "linalg.norm", "mean", "multiply", "power", "square", "sum")


def loss_scaling(graph: Graph) -> set[Node]:
    """Return the ops that multiply a loss by a scale, the ops after them, and the scale's cast."""
    found: set[Node] = set()
    for body in (n.bodies[0] for n in walk(graph.nodes) if n.op in ops.GRADS and n.bodies):
        makers = {var: node for node in body.nodes for var in node.outputs}
        chain, last = [], makers.get(body.outputs[0]) if body.outputs else None
        while last is not None and ops.display_name(last) in _LAST_STEPS:
            chain.append(last)
            casts = [makers[var] for var in last.inputs if _is_given(var, makers) and var in makers]
            factors = [x for x in trees.leaves(last.template) if isinstance(x, int | float)]
            scales = any(x >= _SMALLEST_SCALE for x in factors) or any(
                var.shape in ((), (1,)) and _is_given(var, makers) for var in last.inputs
            )
            if scales and ops.display_name(last) == "multiply":
                found.update(chain, casts)
            last = next((makers[var] for var in last.inputs if not _is_given(var, makers)), None)
    return found


def _is_given(var: Var, makers: dict[Var, Node]) -> bool:
    """Return whether a value comes from outside the body, or is only a cast of one that does."""
    node = makers.get(var)
    is_cast = node is not None and ops.display_name(node) in ops.CASTS
    return node is None or (is_cast and makers.keys().isdisjoint(node.inputs))


def among(tapped: TappedRun, born: Masks) -> Masks:
    """Return those of some births' elements that are overflows of a gradient."""
    if not any(node.op in ops.REVERSE_MODE for node in walk(tapped.graph.nodes)) and not any(
        given.is_gradient for given in tapped.graph.inputs.values()
    ):
        return {}
    computed = {i: visit for i in born if (visit := tapped.taps[i].visit)}
    scaling, measures = loss_scaling(tapped.graph), _measures_of_gradients(tapped)
    scaled = {i for i, visit in computed.items() if visit.node in scaling}
    backward = [i for i in computed if tapped.taps[i].backward and i not in scaled]
    found = {i: born[i] for i in scaled}
    found |= {i: born[i] & masks.inf(tapped.values.marks(i)) for i in measures & computed.keys()}
    poles = _with_no_gradient(tapped, backward) if backward else {}
    return found | {i: born[i] & ~poles[i] if i in poles else born[i] for i in backward}


def _with_no_gradient(tapped: TappedRun, taps: list[int]) -> Masks:
    """Return what ops make bad if the arriving gradient is 0, as at the pole of sqrt."""

    def edit(i: int, given: mx.array, _: mx.array) -> mx.array:
        return mx.zeros_like(given) if "vjp" in tapped.taps[i].derivative else given

    backward = {i for i in tapped.values if tapped.taps[i].backward}
    found: Masks = {}
    for piece in tapped.rerun_pinned(set(taps), backward, edit, as_given=True, reads=False):
        found |= masks.nonempty({i: masks.bad(array) for i, array in piece.items()})
    return found


def _measures_of_gradients(tapped: TappedRun) -> set[int]:
    """Return the taps of a norm or a sum of gradients, by which a program tests them."""
    found: set[int] = set()
    for i in sorted(tapped.values):
        tap, parents = tapped.taps[i], tapped.parents[i]
        if tap.visit is None:
            is_one = tap.side == "input" and tapped.graph.inputs[tap.var].is_gradient
        else:
            passes = not tap.is_computed or op_name(tap) in (*_MEASURES, *ops.MOVES)
            others = (j for j in parents if j not in found)
            is_one = tap.objective == "gradient" or (
                passes
                and not found.isdisjoint(parents)
                and all(tapped.layouts[j].size == 1 for j in others)
            )
        if is_one:
            found.add(i)
    return found


def parameters(graph: Graph) -> set[Var]:
    """Return the arrays that go into a gradient, and those of which they are only casts."""
    nodes = list(walk(graph.nodes))
    found = {var for node in nodes if node.op in ops.REVERSE_MODE for var in reads(node)}
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs) and ops.display_name(node) in ops.MOVES:
            found.update(node.inputs)
    return found
