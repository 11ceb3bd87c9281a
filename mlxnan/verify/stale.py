"""Compares a compiled call with what its Python would compute now, uncompiled."""

import weakref
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from mlxnan.checks import compare, masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.containment import suppressed
from mlxnan.diagnose.fault import call_among
from mlxnan.diagnose.preparation import ProgramRaised, retrace
from mlxnan.fusion import stale_trace
from mlxnan.graph.construct import Shape
from mlxnan.graph.nodes import Call, Graph, Node, Trace, Var
from mlxnan.graph.walk import Visit, backward_slice, visits, walk
from mlxnan.replay.interpreter import Run, replay
from mlxnan.report.model import Hazard
from mlxnan.report.report import Report
from mlxnan.report.sections.verify import Difference, Wrong
from mlxnan.verify.finding import difference, place_of, report_of
from mlxnan.verify.rounding import ROUNDINGS, step_of
from mlxnan.verify.runs import in_vmap
from mlxnan.verify.schedule import Schedule

_MOST_WAITING = 64  # calls that the program has yet to evaluate

Fresh = dict[tuple[Shape, ...], Trace]  # by the shapes that each was traced at


class StaleTraces:
    """Traces some calls again as they are made, since variables may change before they run."""

    def __init__(self) -> None:
        self.compared = 0
        self.refused: dict[str, str] = {}  # the error, for each function that raised
        self._schedule = Schedule()
        self._waiting: dict[Node, Fresh] = {}

    def note_call(self, call: Node) -> None:
        """Trace a call's function again if that is due. The thread must be paused."""
        trace = call.trace
        if trace is None or trace.again is None or call.options["made_trace"]:
            return
        traced_at, shapes = tuple(tuple(shape) for shape, _ in trace.kinds), _shapes(call)
        if not self._schedule.due(weakref.ref(trace.body), shapes, trace.body.nodes):
            return
        with suppressed(ProgramRaised) as tracing:
            self._waiting[call] = {at: retrace(trace, list(at)) for at in {traced_at, shapes}}
        if tracing.error is not None:
            self.refused[trace.name] = str(tracing.error)
        if len(self._waiting) > _MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def are_in(self, graph: Graph) -> bool:
        """Return whether a graph has a call that was traced again."""
        return bool(self._waiting) and not self._waiting.keys().isdisjoint(graph.nodes)

    def check(self, graph: Graph, results: list[Var], when: str) -> Iterator[Report]:
        """Yield a report for each call whose trace froze something that changes a result."""
        for call in [node for node in graph.nodes if node in self._waiting]:
            self.compared += 1
            fresh, hazards = _compared(call, self._waiting.pop(call))
            if hazards and fresh is call.trace:
                yield _without_values(call, hazards, when)
            elif hazards:
                now = stale_trace.with_bodies(graph, {call: fresh})
                if report := _report(graph, now, call, results, hazards, when):
                    yield report


def _shapes(call: Node) -> tuple[Shape, ...]:
    return tuple(tuple(var.shape or ()) for var in call.inputs)


def _compared(call: Node, fresh: Fresh) -> tuple[Trace, list[Hazard]]:
    assert call.trace is not None
    trace, hazards = stale_trace.compare_traces(
        call.trace, list(_shapes(call)), call.site, lambda _, shapes: fresh[tuple(shapes)]
    )
    hazards += filter(None, [stale_trace.frozen_key(call.trace, call.site)])
    unique = {(h.kind, h.frame.file, h.frame.line): h for h in reversed(hazards)}
    return trace, list(reversed(unique.values()))


def _without_values(call: Node, hazards: list[Hazard], when: str) -> Report:
    """Report state that is lost after each call. What it should be by now was never computed."""
    inside = (v for v in visits([call]) if v.site.frame == hazards[0].frame and v.node.outputs)
    visit = next(inside, Visit(call))
    wrong = Wrong(hazards[0].kind, "uncompiled", None, function=call.options["name"])  # type: ignore[arg-type]
    report = report_of(place_of(visit, _unmeasured(visit)), wrong, call_among([call], when))
    return replace(report, hazards=tuple(hazards))


def _unmeasured(visit: Visit) -> Difference:
    var = visit.node.outputs[0]
    return Difference(dtype_name(var.dtype), tuple(var.shape or ()), 0, (), "", "")


def _report(
    graph: Graph, now: Graph, call: Node, results: list[Var], hazards: list[Hazard], when: str
) -> Report | None:
    at = graph.nodes.index(call)
    (then, old_ops), (again, _), (new, new_ops) = (
        _replayed(each, each.nodes[at], results, hazards) for each in (graph, graph, now)
    )
    differences = (_beyond_noise(*arrays) for arrays in zip(then, new, again, strict=True))
    if (harm := next(filter(None, differences), None)) is None:
        return None
    inside = (v for v in visits([call]) if v.site.frame == hazards[0].frame and v.node.outputs)
    visit, found = next(inside, Visit(call)), None
    for i, (old_visit, old) in enumerate(old_ops):
        if i >= len(new_ops) or new_ops[i][0].node.op != old_visit.node.op:  # another branch
            visit = old_visit
            break
        other = new_ops[i][1]
        if not compare.same(old, other):
            visit, found = old_visit, difference(old, other)
            break
    hazards.sort(key=lambda hazard: hazard.frame != visit.site.frame)
    wrong = Wrong(hazards[0].kind, "uncompiled", found, harm, function=call.options["name"])  # type: ignore[arg-type]
    report = report_of(
        place_of(visit, found or _unmeasured(visit)), wrong, call_among([call], when)
    )
    return replace(report, hazards=tuple(hazards))


def _replayed(
    graph: Graph, call: Node, results: list[Var], hazards: list[Hazard]
) -> tuple[list[mx.array], list[tuple[Visit, mx.array]]]:
    """Return the results, and the output of each op of a call that is at a hazard."""
    frames, kept = {hazard.frame for hazard in hazards}, []
    body = call.bodies[0]  # two traces may differ in ops that reach no output
    live = set(walk(backward_slice(Graph({}, body.nodes), body.outputs, {}).nodes))

    def hook(visit: Visit, given: Call, run: Run) -> list[mx.array]:
        outputs = run(given)
        is_shown = visit.node.op not in ("random.next_key", "array.__copy__") and not in_vmap(visit)
        is_shown &= visit.node in live
        if visit.top is call and visit.site.frame in frames and is_shown and outputs:
            kept.append((visit, outputs[0]))
        return outputs

    return replay(graph, results, hook), kept


def _beyond_noise(then: mx.array, now: mx.array, again: mx.array) -> Difference | None:
    """Compare two uncompiled runs. They round alike, so only an unordered sum needs room."""
    if then.shape != now.shape:
        return difference(then, now)
    if not then.size or compare.same(then, now):
        return None
    share = 0.0
    if masks.is_float(then):
        spread = compare.distance({0: again}, {0: then}) or 0.0
        share = ROUNDINGS * max(spread, step_of(then.dtype))
    found = difference(then, now, share)
    return found if found.count else None
