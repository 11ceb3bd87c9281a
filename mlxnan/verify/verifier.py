"""Picks the evaluations to check, runs each check on them, and keeps count."""

import time
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from dataclasses import replace

from mlxnan.checks.dtypes import NARROW
from mlxnan.containment import contained, suppressed
from mlxnan.core import progress
from mlxnan.core.budget import OutOfTime
from mlxnan.core.source import Place
from mlxnan.diagnose import preparation
from mlxnan.diagnose.fault import call_among, unseen_in
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.construct import new_node
from mlxnan.graph.nodes import Call, Evaluation, Graph, Node, Var
from mlxnan.graph.walk import backward_slice, calls_compiled, walk
from mlxnan.replay import limits
from mlxnan.replay.edits import source_key
from mlxnan.replay.safety import crashing_op
from mlxnan.replay.symptom import Results
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.report.sections.verify import Reference, Verified, Wrong
from mlxnan.verify import kernels
from mlxnan.verify.finding import OpError, place_of, report_of
from mlxnan.verify.flow import Flow
from mlxnan.verify.harm import harm
from mlxnan.verify.op_checks import OpChecker
from mlxnan.verify.runs import op_runs
from mlxnan.verify.schedule import Schedule
from mlxnan.verify.stale import StaleTraces
from mlxnan.verify.updates import Updates

# Whatever the schedule says, checks pause once they have taken this long beyond the program's time.
_FREE_SECONDS = 30.0
# The graphs that are kept of arrays with an error that has done no harm yet.
_MOST_KEPT, _MOST_KEPT_OPS, _MOST_KEPT_BYTES = 16, 256, 1 << 20
_REFERENCES: dict[str, Reference] = {"wrap": "int64", "device": "cpu"}


class Verifier:
    """Checks the healthy evaluations of one process. Its methods expect the thread to be paused."""

    def __init__(self, options: DiagnosisOptions) -> None:
        self._options = options
        self._evaluations, self._trials = Schedule(), Schedule()
        self._stale, self._updates = StaleTraces(), Updates()
        self._counts: Counter[str] = Counter()
        self._notes: dict[str, None] = {}
        self._kept: dict[Var, Graph] = {}
        self._isolated: set[Hashable] = set()  # kinds of evaluation, since that takes long
        self._started, self._spent = time.monotonic(), 0.0

    def note_call(self, call: Node) -> None:
        """Take a compiled call that the program has just made."""
        started = time.monotonic()
        if self._has_time(started):
            with contained("tracing again"):
                self._stale.note_call(call)
            self._spent += time.monotonic() - started

    def _has_time(self, now: float) -> bool:
        if 2 * self._spent <= _FREE_SECONDS + now - self._started:
            return True
        self._notes[wording.CHECKS_PAUSED] = None
        return False

    def check(self, evaluation: Evaluation, number: int) -> list[Report]:
        """Return the findings in an evaluation, if it is one of those that are checked."""
        graph, reports = evaluation.graph, list[Report]()
        real = {v.var: v.held.array for v in evaluation.values if v.var not in graph.inputs}
        if not real:
            return []
        self._counts["evaluations"] += 1
        kind, started = _kind(graph), time.monotonic()
        shapes = hash(tuple(held.array.shape for held in graph.inputs.values()))
        stands_for = self._evaluations.due(kind, shapes, graph.nodes)
        stands_for = stands_for if stands_for and self._has_time(started) else 0
        if not stands_for and not self._stale.are_in(graph):
            return []
        when = f"evaluation {number:,}"
        results = [v.var for v in evaluation.values if v.is_result and v.var in real]
        # A call that could not be seen into often cannot be replayed either.
        guard = suppressed(Exception) if unseen_in(graph) else contained("verifying")
        seconds = limits.bearable_budget(self._options.seconds)
        with guard, suppressed(limits.TooLarge, OutOfTime) as cut, seconds.enforced():
            limits.check_length(graph)
            with progress.tracking(), preparation.replayable(graph):
                reports += self._stale.check(graph, list(real), when)
                if stands_for and not reports:
                    reports += self._check_kernels(graph, real, kind, when)
                if stands_for and not reports:
                    reports += self._check_ops(graph, list(real), results, kind, stands_for, when)
        if isinstance(cut.error, OutOfTime):
            self._notes[wording.budget_ended(seconds.seconds)] = None
        if stands_for:
            self._counts["unfinished" if guard.error or cut.error else "checked"] += 1
        self._spent += time.monotonic() - started
        return reports

    def conclude(self) -> list[Report]:
        """Return the findings that only the whole run shows."""
        findings = self._updates.at_the_end()
        return [report_of(*finding, "the whole run") for finding in findings]

    def add_to(self, report: Report) -> Report:
        """Return the summary of a run with what was verified."""
        if not (counts := self._counts)["evaluations"]:  # as when children do all the work
            return report
        section = Verified(
            counts["evaluations"],
            counts["checked"],
            counts["unfinished"],
            counts["compiled"],
            self._stale.compared,
            counts["float32"],
            counts["int64"],
            counts["cpu"],
            counts["too large"] + counts["refused"],
        )
        refused = (wording.not_traced_again(*each) for each in self._stale.refused.items())
        return report.with_section(section).with_notes(*self._notes, *refused)

    def _check_kernels(
        self, graph: Graph, real: Results, kind: Hashable, when: str
    ) -> Iterator[Report]:
        if kind in self._isolated or not calls_compiled(graph):
            return
        self._counts["compiled"] += sum(node.op == "compile" for node in walk(graph.nodes))
        if (test := kernels.disagreement(graph, real)) is None:
            return
        self._isolated.add(kind)
        report, note = kernels.isolate(test, real, when, self._options)
        self._notes |= dict.fromkeys(filter(None, [note]))
        yield from filter(None, [report])

    def _check_ops(
        self,
        graph: Graph,
        values: list[Var],
        results: list[Var],
        kind: Hashable,
        stands_for: int,
        when: str,
    ) -> Iterator[Report]:
        flow = Flow(_with_literals(self._with_kept(graph)), values)
        checker = OpChecker(flow, self._counts)
        errors = checker.errors(deque(op_runs(flow.graph)))
        # A counter wraps in just one step, which the schedule would pass over.
        self._evaluations.check_within(kind, checker.runs_to_a_wrap / 2)
        found = list(self._updates.check(flow, stands_for))
        errors += [each for each in found if isinstance(each, OpError)]
        for error in errors if results and not crashing_op(graph) else ():
            first = error.visits[0]
            # An error that has proved harmless is tried ever more rarely.
            if self._trials.due((kind, source_key(first), error.cause, error.backward)):
                if (result := harm(flow, error, errors, results)) is not None:
                    against = _REFERENCES.get(error.cause, "float32")
                    wrong = Wrong(error.cause, against, error.difference, result)
                    place = place_of(first, error.difference, error.backward)
                    yield report_of(place, wrong, call_among([first.top], when))
                    return
                self._keep(flow, error)
        lasting: list[tuple[Place, Wrong]] = [x for x in found if not isinstance(x, OpError)]
        yield from (report_of(*finding, when) for finding in lasting)

    def _keep(self, flow: Flow, error: OpError) -> None:
        """Keep how the arrays were made that have an error in them, for it may do harm later."""
        spoiled = {*error.visits, *flow.after(error.visits)} if error.cause != "stall" else set()
        for var in [var for var, source in flow.results.items() if source in spoiled][:_MOST_KEPT]:
            part = backward_slice(flow.graph, [var], {})
            size = sum(held.array.nbytes for held in part.inputs.values())
            if len(list(walk(part.nodes))) <= _MOST_KEPT_OPS and size <= _MOST_KEPT_BYTES:
                self._kept[var] = part
        for var in list(self._kept)[:-_MOST_KEPT]:
            del self._kept[var]

    def _with_kept(self, graph: Graph) -> Graph:
        parts = [self._kept[var] for var in graph.inputs if var in self._kept]
        inputs = {var: held for var, held in graph.inputs.items() if var not in self._kept}
        for part in parts:
            inputs |= part.inputs
        nodes = dict.fromkeys(node for part in (*parts, graph) for node in part.nodes)
        return Graph(inputs, list(nodes))


def _kind(graph: Graph) -> Hashable:
    """Return a key that is the same for each step of a loop, and differs for each trace."""
    return hash(
        tuple(
            (node.op, id(node.trace), node.site.stack and node.site.stack[-1].line, var.dtype)
            for node in graph.nodes
            for var in node.outputs[:1]
        )
    )


def _with_literals(graph: Graph) -> Graph:
    """Make an op of each `mx.array` that rounded the program's numbers to a narrow float."""
    inputs, nodes = dict(graph.inputs), []
    for var, held in graph.inputs.items():
        if held.literal is not None and var.dtype in NARROW:
            del inputs[var]
            template: Call = (held.literal, var.dtype), {}
            nodes.append(replace(new_node("array", [], [var]), template=template, site=held.site))
    return Graph(inputs, nodes + graph.nodes)
