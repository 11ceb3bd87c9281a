"""Recognises a known origin in a new evaluation, for far less than a search costs."""

from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import REFUSALS, contained, suppressed
from mlxnan.core.source import Place
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Call, Graph, Node
from mlxnan.graph.ops import GRADS, display_name
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import CannotReplay, Interpreter, Run
from mlxnan.replay.taps import gradient_hook
from mlxnan.undo import flow


def origin_among(origins: Collection[Place], graph: Graph) -> Place | None:
    """Return an origin that makes its NaN or Inf in this graph too, and where it does.

    It replays the graph once at most, and evaluates that only up to the origin's op.
    """
    with contained("replaying a repeated fault"), devices.device_for(graph):
        search = _Replay(graph, origins)
        try:
            with suppressed(*REFUSALS, CannotReplay):
                search.interpreter.run(graph.nodes if search.origins else [])
        except _Found as found:
            return found.place
        finally:
            search.interpreter.values.clear()
    return None


class _Found(Exception):
    def __init__(self, place: Place) -> None:
        self.place = place


class _Replay:
    """A replay that ends at the first of some origins that fails."""

    def __init__(self, graph: Graph, origins: Collection[Place]) -> None:
        self.origins = [place for place in origins if place.kind in ("input", "nan", "inf")]
        self._in_data = [place for place in origins if place.kind == "input"]
        self._at_ops = [p for p in self.origins if p.kind != "input" and p.stack]
        self._lines = {place.stack[-1].line for place in self._at_ops}
        # For each run of such an op: the gradients of its outputs, and of its operands.
        self._gradients: list[tuple[Place, list[mx.array], list[mx.array]]] = []
        self.interpreter = Interpreter({v: x.array for v, x in graph.inputs.items()}, self._hook)

    def _look_at_batch(self, step: Node) -> None:
        """End the replay if the step is given a value that came in as data before."""
        arrays = self.interpreter.read(flow.operands(step))
        devices.evaluate(arrays)
        for counts in map(checks.statistics, compress(arrays, checks.nonfinite(arrays))):
            found = {"nan": counts.nan, "+inf": counts.posinf, "-inf": counts.neginf}
            for place in self._in_data:
                if found.get(place.value):
                    raise _Found(place)

    def _hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node = visit.node
        if self._in_data and node.bodies and visit.parent is None:
            self._look_at_batch(node)
        if node.op in (*GRADS, "checkpoint") and not visit.transformed:
            body = node.bodies[0]
            self.interpreter.values.update(zip(body.params, trees.arrays(call), strict=False))
            self.interpreter.run(body.nodes, visit._replace(node=_as_a_call(node)))
        place = self._origin_at(node)
        if place is not None and visit.transformed and place.phase == "backward":
            return self._with_gradients_kept(place, call, run)
        outputs = run(call)
        if place is not None and not visit.transformed and _fails(place, call, run, outputs):
            raise _Found(_at_first_bad(place, outputs) if place.phase == "forward" else place)
        # A gradient that overflows does so only with the real gradient of what follows.
        while node.op in GRADS and not visit.transformed and self._gradients:
            place, given, made = self._gradients.pop()
            if given and _is_a_birth(place, given, made):
                raise _Found(place)
        return outputs

    def _origin_at(self, node: Node) -> Place | None:
        stack = node.site.stack
        if node.bodies or not stack or stack[-1].line not in self._lines:
            return None
        same = (p for p in self._at_ops if (p.stack[-1], p.op) == (stack[-1], display_name(node)))
        return next(same, None)

    def _with_gradients_kept(self, place: Place, call: Call, run: Run) -> list[mx.array]:
        given: list[mx.array] = []
        made: list[mx.array] = []
        self._gradients.append((place, given, made))
        outputs = run(trees.map_arrays(lambda x: _keeping_gradient(x, made), call))
        return [_keeping_gradient(x, given) for x in outputs]


def _at_first_bad(place: Place, outputs: list[mx.array]) -> Place:
    """Return the place with the first bad element of these outputs."""
    array = next(compress(outputs, checks.nonfinite(outputs)))
    return replace(place, shape=array.shape, index=checks.statistics(array).first_bad or ())


def _as_a_call(transform: Node) -> Node:
    return Node("call", transform.template, transform.inputs, transform.site, transform.device)


def _keeping_gradient(array: mx.array, kept: list[mx.array]) -> mx.array:
    """Return the same values, whose gradient goes into `kept`."""

    def keep(gradient: mx.array) -> mx.array:
        kept.append(gradient)
        return gradient

    return gradient_hook(array, keep) if mx.issubdtype(array.dtype, mx.floating) else array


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
    return _is_a_birth(place, operands, outputs)


def _is_a_birth(place: Place, operands: list[mx.array], outputs: list[mx.array]) -> bool:
    devices.evaluate([*outputs, *operands])
    if not any(checks.nonfinite(outputs)):
        return False
    bad = list(compress(operands, checks.nonfinite(operands)))
    if not bad or place.kind != "nan":
        return not bad
    has_nan = [any(checks.statistics(x).nan for x in side) for side in (bad, outputs)]
    return has_nan == [False, True]
