"""The audit of a healthy run: which evaluations to look into, and what came of it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlxnan.containment import suppressed
from mlxnan.core import progress
from mlxnan.core.budget import Budget, OutOfTime
from mlxnan.core.source import Frame
from mlxnan.core.weak import WeakKeys
from mlxnan.failures import first_line
from mlxnan.graph.nodes import Body, Evaluation, Graph, Node
from mlxnan.graph.walk import Visit, visits, walk
from mlxnan.replay.limits import bearable_budget
from mlxnan.replay.safety import crashing_op
from mlxnan.replay.sandbox import Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.report.model import Fix, Hazard
from mlxnan.report.sections.noise import Audited, Noise, Schedule, Stop
from mlxnan.report.words import at
from mlxnan.sampling import assessment, draws, earlier_draws, schedules, stop_gradient
from mlxnan.sampling.draws import Source
from mlxnan.sampling.forced_draws import ForcedDraws, Oracle

# Of the evaluations that a line draws in. The last one is audited too, when the program ends.
_DUE = frozenset({1, 2, 3, *(4**power for power in range(1, 16))})
_MOST_USES = 4  # kinds of evaluation, such as training and validation, that are counted apart
_MOST_PENDING = 4  # evaluations that may yet turn out to be a line's last
_MOST_ELEMENTS = 50_000_000  # a trial holds several numbers for each

Use = tuple[Source, int]


@dataclass
class _Line:
    """What the audit has found of one line that draws."""

    source: Source
    uses: Counter[int] = field(default_factory=Counter)  # by kind of evaluation
    holders: set[Node] = field(default_factory=set)  # the top-level nodes of its last evaluation
    evaluations: int = 0
    problem: str | None = None
    is_suspect: bool = False  # some forced replay failed, however unlikely that may be
    hazard: Hazard | None = None
    fix: Fix | None = None
    repeats: Hazard | None = None
    schedules: list[Schedule] = field(default_factory=list)

    @property
    def probability(self) -> float:
        return (self.hazard.probability or 0) if self.hazard else 0

    def audit(self, oracle: Oracle, begun: set[Node], sweeps: bool) -> None:
        """Assess the line's draws. An earlier evaluation ran the nodes in `begun` in part.

        A loop that reads only its loss finishes each update in the next evaluation. Those draws
        are audited apart from the new ones, or one call would count twice.
        """
        if op := crashing_op(oracle.graph):
            raise ValueError(f"on other values, {op} may crash this MLX")
        oracle.add_silent_faults()
        if oracle.fails(oracle.graph):
            raise ValueError("uncompiled, the step fails as it is")
        ages = (False, True) if begun else (False,)
        parts = [self._forced_draws(oracle, begun, is_old) for is_old in ages]
        parts = [forced for forced in parts if forced.size]
        if not parts or (frame := self.source[1]) is None:
            return
        try:
            for forced in parts:
                self._assess(forced, frame)
        finally:
            self.is_suspect = oracle.has_failed
        if parts[0].first.can_force:
            self.evaluations += 1
        else:
            self.problem = "it has no extremes to force, and was only rerun with other keys"
        if sweeps:
            self.schedules += schedules.sweep(parts[0], is_failing=False)

    def _forced_draws(self, oracle: Oracle, begun: set[Node], is_old: bool) -> ForcedDraws:
        def is_chosen(visit: Visit) -> bool:
            return draws.source_of(visit) == self.source and (visit.top in begun) == is_old

        forced = ForcedDraws(oracle, is_chosen)
        if forced.size > _MOST_ELEMENTS:
            raise ValueError(f"it draws more than {_MOST_ELEMENTS:,} elements a step")
        return forced

    def _assess(self, forced: ForcedDraws, frame: Frame) -> None:
        visit = forced.first.visit
        if any(v.node.trace and v.node.trace.body.calls > 1 for v in visit.ancestry()):
            self.repeats = self.repeats or draws.repeated_among([visit]).get(visit)
        risk = assessment.assess(forced)
        # Within its error, a later estimate is no news.
        if risk is not None and risk.probability > self.probability * 1.5:
            self.hazard, self.fix = assessment.hazard(forced, risk, frame), None  # if time ends
            self.hazard, self.fix = assessment.explain(forced, risk, frame)


class Audit:
    """Audits the draws of a run within a budget. `ready` is a block that can replay a graph."""

    def __init__(
        self, budget: float, ready: Callable[[Graph], AbstractContextManager[None]]
    ) -> None:
        self._budget = self._left = budget
        self._ready = ready
        self._lines: dict[Source, _Line] = {}
        self._last: dict[Evaluation, dict[Use, set[Node]]] = {}
        self._known: WeakKeys[Body, dict[object, list[Source]]] = WeakKeys()
        self._stops: dict[Source, Stop] = {}

    def see(self, evaluation: Evaluation) -> None:
        """Take a healthy evaluation, and audit the lines that are due."""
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
        """Return a node's draws and `stop_gradient`s. A compiled step is walked only once."""
        if node.trace is None:
            return _sources_in(node)
        by_call = self._known.setdefault(node.trace.body, {})
        if node.site.stack not in by_call:
            by_call[node.site.stack] = _sources_in(node)
        return by_call[node.site.stack]

    def _count(self, evaluation: Evaluation, source: Source, holders: set[Node]) -> None:
        line = self._lines.setdefault(source, _Line(source))
        uses, kind = line.uses, len(evaluation.graph.nodes)
        kind = kind if kind in uses or len(uses) < _MOST_USES else -1
        uses[kind] += 1
        begun, line.holders = holders & line.holders, holders
        for pending in self._last.values():
            pending.pop((source, kind), None)
        # Half of the budget is kept for lines that are yet to come, and for the last evaluations.
        has_time = self._left > self._budget / 2 or not line.evaluations
        if uses[kind] in _DUE and has_time and line.hazard is None:
            self._audit(evaluation, line, begun, sweeps=uses[kind] == 1)
        else:
            self._last.setdefault(evaluation, {})[source, kind] = begun
        self._last = dict([item for item in self._last.items() if item[1]][-_MOST_PENDING:])

    def finish(self) -> tuple[tuple[Hazard, ...], tuple[Fix, ...], Noise]:
        """Audit the last evaluations, and return all findings, the likeliest hazard first."""
        while self._last:
            evaluation, uses = self._last.popitem()
            for (source, _), begun in uses.items():
                self._audit(evaluation, self._lines[source], begun, sweeps=True)
        lines = list(self._lines.values())
        risky = sorted((line for line in lines if line.hazard), key=lambda line: -line.probability)
        hazards = [*(line.hazard for line in risky), *(line.repeats for line in lines)]
        fixes = [
            replace(line.fix, change=line.fix.change + at(line.source[1] if risky[1:] else None))
            for line in risky
            if line.fix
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

    def _audit(self, evaluation: Evaluation, line: _Line, begun: set[Node], sweeps: bool) -> None:
        op, frame = line.source
        doing = f"auditing {op}{at(frame)}"
        # A program may hold anything, and the audit never ends a run.
        with suppressed(Exception) as auditing, self._spending(evaluation.graph, doing):
            graph = earlier_draws.with_draws(evaluation.graph)
            line.audit(Oracle(evaluation, graph, {}), begun, sweeps)
        if (error := auditing.error) is not None:
            line.problem = _reason(error)
            if isinstance(error, OutOfTime) and line.is_suspect and line.hazard is None:
                line.problem = f"it failed when forced, but {line.problem}"

    def _check_stop(self, evaluation: Evaluation, source: Source) -> None:
        graph = evaluation.graph
        audited = (visit for visit in visits(graph.nodes) if _is_audited(visit.node))
        if not (found := [visit for visit in audited if draws.source_of(visit) == source]):
            return
        healthy = {v.var: mx.zeros(v.held.array.shape, mx.bool_) for v in evaluation.values}
        site = stop_gradient.StopSite(Symptom(graph, healthy), found)
        doing = f"checking stop_gradient{at(source[1])}"
        with (
            suppressed(Exception) as checking,
            self._spending(graph, doing) as budget,
            Sandbox(Budget(budget.left / 2)) as sandbox,
        ):
            stop = site.check(sandbox, not stop_gradient.is_mlxs_own(found[0]))
        if (error := checking.error) is not None:
            problem = f"Not checked: {_reason(error)}."
            stop = Stop(source[1], site.is_compiled, None, problem=problem)
        self._stops[source] = stop


def _is_audited(node: Node) -> bool:
    return draws.is_noise(node) or stop_gradient.is_stop(node)


def _sources_in(node: Node) -> list[Source]:
    if not any(map(_is_audited, walk([node]))):
        return []
    return list(dict.fromkeys(draws.source_of(v) for v in visits([node]) if _is_audited(v.node)))


def _reason(error: Exception) -> str:
    return "the budget ended; raise --budget" if isinstance(error, OutOfTime) else first_line(error)
