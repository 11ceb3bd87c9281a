"""Recognises a fault that has had its report, for far less than a search for its origin costs."""

from collections.abc import Callable, Collection, Hashable, Iterable
from functools import lru_cache

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import REFUSALS, contained, suppressed
from mlxnan.core.source import Place
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose import detect
from mlxnan.diagnose.fault import Fault
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Body, Call, Evaluation, Graph, Input, Node, Provenance, Value, Var
from mlxnan.graph.ops import GRADS, display_name
from mlxnan.graph.walk import Visit
from mlxnan.history.training_steps import gradients_in, may_be_a_step
from mlxnan.replay.interpreter import CannotReplay, Interpreter, Run
from mlxnan.undo import flow

_REACHED: "WeakKeys[Body, dict[tuple[int, ...], list[int]]]" = WeakKeys()


def mark_reported(fault: Fault, evaluation: Evaluation) -> None:
    """Mark the arrays whose bad values a report was about, for `unexplained`."""
    inputs = [value.held for value in evaluation.values]
    if fault.place is not None and fault.place.kind == "input":  # as a weight from a file is
        given = evaluation.graph.inputs.values()
        inputs += [x for x in given if x.array.shape == fault.place.shape and x.source != "unseen"]
    mark(inputs, fault.key)


def mark(inputs: list[Input], key: Hashable) -> None:
    """Mark the non-finite ones among some arrays as reported under a `Fault.key`."""
    for given, flag in zip(inputs, checks.nonfinite([x.array for x in inputs]), strict=True):
        if flag:
            given.reported = key


def unexplained(
    evaluation: Evaluation, is_reported: Callable[[Hashable], bool], past_steps: bool
) -> list[Value] | None:
    """Return the values that need a check, as they come of no array that has had its report.

    The others take the mark over. None if nothing is left to check, silent faults included.
    Unless `past_steps`, a training step that reads such an array is checked as any other.
    """
    graph = evaluation.graph
    known = graph.inputs | {value.var: value.held for value in evaluation.values}
    marked = {v: x for v, x in known.items() if x.reported and is_reported(x.reported)}
    steps = [n for n in graph.nodes if may_be_a_step(n) and gradients_in(n)] if marked else []
    read = {var for node in steps for var in flow.operands(node)}
    if not past_steps:
        marked = {var: given for var, given in marked.items() if var not in read}
    if not marked:
        return evaluation.values
    # Beside one bad element there is room for a new fault, which must not be missed. But a bad
    # weight spoils all that follows.
    weights = read.union(*map(_weights_in, graph.nodes))
    bits = {v: 1 for v, x in marked.items() if v in weights or _is_all_bad(x.array)}
    if not bits:
        return evaluation.values
    first = marked[next(iter(bits))]
    parts = [part for part in first.provenance if part.origin.place.key == first.reported]
    reached = _reach(graph.nodes, dict(bits))
    theirs = [
        value for value in evaluation.values if value.var in reached and not value.held.reported
    ]
    for value in detect.bad_values(Evaluation(graph, theirs)):
        value.held.reported = first.reported
        value.held.provenance = tuple(inherited(part, value.held.array) for part in parts[:1])
    rest = [value for value in evaluation.values if value.var not in reached]
    if weights.isdisjoint(bits) and any(value.is_result for value in rest):
        return rest
    return rest if detect.bad_values(Evaluation(graph, rest)) else None


def _weights_in(node: Node) -> Iterable[Var]:
    return node.inputs if node.op == "compile" else node.weights


def _is_all_bad(array: mx.array) -> bool:
    return array.size == 1 or checks.statistics(array).finite_max is None


def inherited(part: Provenance, array: mx.array) -> Provenance:
    """Return the same provenance for all bad elements of another array."""
    return Provenance(part.kind, _everywhere(array.shape), part.origin)


@lru_cache(256)
def _everywhere(shape: tuple[int, ...]) -> mx.array:
    mx.eval(mask := mx.broadcast_to(mx.array(True), shape))
    return mask


def _reach(nodes: list[Node], bits: dict[Var, int]) -> dict[Var, int]:
    """Do as `flow.spread`, but for each output of a compiled call apart."""
    for node in nodes:
        if node.trace is None:
            flow.spread([node], bits)
        elif given := tuple(i for i, var in enumerate(node.inputs) if var in bits):
            body = node.trace.body
            if given not in (known := _REACHED.setdefault(body, {})):
                inner = _reach(body.nodes, {body.params[i]: 1 for i in given})
                known[given] = [i for i, var in enumerate(body.outputs) if var in inner]
            bits.update((node.outputs[i], 1) for i in known[given])
    return bits


def origin_among(origins: Collection[Place], graph: Graph) -> Place | None:
    """Return an origin that makes its NaN or Inf in this graph too.

    It replays no more than the forward pass, and evaluates that only up to the origin's op.
    """
    for place in origins:
        if place.kind == "input":
            alike = [x.array for x in graph.inputs.values() if x.array.shape == place.shape]
            if any(checks.nonfinite(alike)):
                return place
    if wanted := [place for place in origins if place.kind in ("nan", "inf") and place.stack]:
        with contained("replaying a repeated fault"), devices.device_for(graph):
            search = _ForwardPass(graph, wanted)
            try:
                with suppressed(*REFUSALS, CannotReplay):
                    search.interpreter.run(graph.nodes)
            except _Found as found:
                return found.place
            finally:
                search.interpreter.values.clear()
    return None


class _Found(Exception):
    def __init__(self, place: Place) -> None:
        self.place = place


class _ForwardPass:
    """A replay that ends at the first of some origins that fails."""

    def __init__(self, graph: Graph, origins: list[Place]) -> None:
        self._origins = origins
        self._lines = {place.stack[-1].line for place in origins}
        self.interpreter = Interpreter({v: x.array for v, x in graph.inputs.items()}, self._hook)

    def _hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node = visit.node
        if node.op in GRADS and not visit.transformed:
            body = node.bodies[0]
            self.interpreter.values.update(zip(body.params, trees.arrays(call), strict=False))
            self.interpreter.run(body.nodes, visit._replace(node=_as_a_call(node)))
        outputs = run(call)
        if node.site.stack and node.site.stack[-1].line in self._lines and not node.bodies:
            for place in self._origins:
                is_it = place.stack[-1] == node.site.stack[-1] and place.op == display_name(node)
                if is_it and not visit.transformed and _fails(place, call, run, outputs):
                    raise _Found(place)
        return outputs


def _as_a_call(grad: Node) -> Node:
    return Node("call", grad.template, grad.inputs, grad.site, grad.device)


def _fails(place: Place, call: Call, run: Run, outputs: list[mx.array]) -> bool:
    """Return whether an op, or its derivative, makes a bad value that its operands do not have."""
    template, operands = trees.split(call)
    if place.phase == "backward":
        floats = [i for i, x in enumerate(operands) if mx.issubdtype(x.dtype, mx.floating)]

        def op(*given: mx.array) -> list[mx.array]:
            changed = dict(enumerate(operands)) | dict(zip(floats, given, strict=True))
            return run(trees.fill(template, changed.values()))

        ones = list(map(mx.ones_like, outputs))
        outputs = mx.vjp(op, [operands[i] for i in floats], ones)[1]
    devices.evaluate([*outputs, *operands])
    if not any(checks.nonfinite(outputs)):
        return False
    bad = [x for x, flag in zip(operands, checks.nonfinite(operands), strict=True) if flag]
    if not bad or place.kind != "nan":
        return not bad
    has_nan = [any(checks.statistics(x).nan for x in side) for side in (bad, outputs)]
    return has_nan == [False, True]
