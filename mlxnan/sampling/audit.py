"""The audit of a healthy run: which evaluations to look into, and what came of it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import mlx.core as mx

from mlxnan.containment import suppressed
from mlxnan.core import progress
from mlxnan.core.budget import Budget, OutOfTime
from mlxnan.failures import first_line
from mlxnan.graph.nodes import Body, Evaluation, Graph, Node
from mlxnan.graph.walk import visits, walk
from mlxnan.replay.limits import bearable_budget
from mlxnan.replay.sandbox import Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.report.model import Fix, Hazard
from mlxnan.report.sections.noise import Audited, Noise, Stop
from mlxnan.report.words import at
from mlxnan.sampling import draws, earlier_draws, stop_gradient
from mlxnan.sampling.draws import Source
from mlxnan.sampling.lines import Line
from mlxnan.sampling.oracle import Oracle

# Of the evaluations that a line draws in. The last one is audited too, when the program ends.
_DUE = frozenset({1, 2, 3, *(4**power for power in range(1, 16))})
_MOST_USES = 4  # kinds of evaluation, such as training and validation, that are counted apart
_MOST_HELD = 4  # evaluations that may yet turn out to be a line's last

Use = tuple[Source, int]


class Audit:
    """`ready` is a block in which a graph can be replayed, and raises if it cannot be."""

    def __init__(
        self, budget: float, ready: Callable[[Graph], AbstractContextManager[None]]
    ) -> None:
        self._budget = self._left = budget
        self._ready = ready
        self._lines: dict[Source, Line] = {}
        self._uses: dict[Source, Counter[int]] = {}
        self._last: dict[Evaluation, dict[Use, set[Node]]] = {}
        self._known: weakref.WeakKeyDictionary[Body, dict[object, list[Source]]]
        self._known = weakref.WeakKeyDictionary()
        self._holders: dict[Source, set[Node]] = {}  # the top-level nodes of its last evaluation
        self._stops: dict[Source, Stop] = {}

    def see(self, evaluation: Evaluation) -> None:
        """Call with each healthy evaluation."""
        if not any(value.is_result for value in evaluation.values):
            return
        graphs = [*earlier_draws.links(evaluation.graph).values(), evaluation.graph]
        holders: dict[Source, set[Node]] = {}
        for node in (node for graph in graphs for node in graph.nodes):
            for source in self._sources(node):
                holders.setdefault(source, set()).add(node)
        for source, nodes in holders.items():
            if source[0] != "stop_gradient":
                self._count(evaluation, source, nodes)
            elif source not in self._stops:
                self._check_stop(evaluation, source)

    def _sources(self, node: Node) -> list[Source]:
        """Its draws and stops. A long loop must not walk its compiled step every time."""
        if node.trace is None:
            return _sources_in(node)
        by_call = self._known.setdefault(node.trace.body, {})
        if node.site.stack not in by_call:
            by_call[node.site.stack] = _sources_in(node)
        return by_call[node.site.stack]

    def _count(self, evaluation: Evaluation, source: Source, holders: set[Node]) -> None:
        line = self._lines.setdefault(source, Line(source))
        uses = self._uses.setdefault(source, Counter())
        kind = len(evaluation.graph.nodes)
        kind = kind if kind in uses or len(uses) < _MOST_USES else -1
        uses[kind] += 1
        begun, self._holders[source] = holders & self._holders.get(source, set()), holders
        for held in self._last.values():
            held.pop((source, kind), None)
        # Half of the budget is kept for lines that are yet to come, and for the last evaluations.
        has_time = self._left > self._budget / 2 or not line.evaluations
        if uses[kind] in _DUE and has_time and line.hazard is None:
            self._audit(evaluation, line, begun, sweeps=uses[kind] == 1)
        else:
            self._last.setdefault(evaluation, {})[source, kind] = begun
        self._last = dict([item for item in self._last.items() if item[1]][-_MOST_HELD:])

    def finish(self) -> tuple[tuple[Hazard, ...], tuple[Fix, ...], Noise]:
        """Audits the last evaluations. The likeliest hazard comes first."""
        while self._last:
            evaluation, uses = self._last.popitem()
            for (source, _), begun in uses.items():
                self._audit(evaluation, self._lines[source], begun, sweeps=True)
        lines = list(self._lines.values())
        risky = sorted((line for line in lines if line.hazard), key=lambda line: -line.probability)
        hazards = [*(line.hazard for line in risky), *(line.repeats for line in lines)]
        fixes = [
            replace(line.fix, change=line.fix.change + at(line.hazard.frame) * (len(risky) > 1))
            for line in risky
            if line.fix and line.hazard
        ]
        noise = Noise(
            schedules=tuple({s.frame: s for line in lines for s in line.schedules}.values()),
            stops=tuple(self._stops.values()),
            audited=tuple(Audited(*line.source, line.evaluations, line.problem) for line in lines),
        )
        return tuple(dict.fromkeys(filter(None, hazards))), tuple(fixes), noise

    @contextmanager
    def _spending(self, graph: Graph, doing: str) -> Iterator[Budget]:
        budget = bearable_budget(self._left)
        try:
            if not budget.left:
                raise OutOfTime
            with progress.tracking(), budget.enforced(), self._ready(graph):
                progress.stage(doing)
                yield budget
        finally:
            self._left -= budget.seconds - budget.left

    def _audit(self, evaluation: Evaluation, line: Line, begun: set[Node], sweeps: bool) -> None:
        op, frame = line.source
        doing = f"auditing {op}{at(frame)}"
        # A program may hold anything, and the audit never ends a run.
        with suppressed(Exception) as auditing, self._spending(evaluation.graph, doing):
            line.audit(
                Oracle(evaluation, earlier_draws.with_draws(evaluation.graph), {}), begun, sweeps
            )
        if (error := auditing.error) is not None:
            line.problem = _reason(error)
            if isinstance(error, OutOfTime) and line.is_suspect and line.hazard is None:
                line.problem = f"it failed when forced, but {line.problem}"

    def _check_stop(self, evaluation: Evaluation, source: Source) -> None:
        graph = evaluation.graph
        found = [
            v for v in visits(graph.nodes) if _is_ours(v.node) and draws.source_of(v) == source
        ]
        if not found:
            return
        healthy = {v.var: mx.zeros(v.held.array.shape, mx.bool_) for v in evaluation.values}
        path = stop_gradient.StopSite(Symptom(graph, healthy), found)
        doing = f"checking stop_gradient{at(source[1])}"
        with (
            suppressed(Exception) as checking,
            self._spending(graph, doing) as budget,
            Sandbox(Budget(budget.left / 2)) as sandbox,
        ):
            stop = path.check(sandbox, not stop_gradient.is_mlxs_own(found[0]))
        if (error := checking.error) is not None:
            stop = Stop(
                source[1], path.is_compiled, None, problem=f"Not checked: {_reason(error)}."
            )
        self._stops[source] = stop


def _is_ours(node: Node) -> bool:
    return draws.is_noise(node) or stop_gradient.is_stop(node)


def _sources_in(node: Node) -> list[Source]:
    if not any(map(_is_ours, walk([node]))):
        return []
    return list(dict.fromkeys(draws.source_of(v) for v in visits([node]) if _is_ours(v.node)))


def _reason(error: Exception) -> str:
    if isinstance(error, OutOfTime):
        return "the budget ended; raise --budget"
    return first_line(error)
