"""The audit of a healthy run: which evaluations to look into, and what came of it."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxnan import compat
from mlxnan.diagnose import progress
from mlxnan.fusion.case import Case
from mlxnan.fusion.child import OutOfTime
from mlxnan.fusion.lab import Lab
from mlxnan.graph.nodes import Body, Graph, Node, Window, walk
from mlxnan.graph.replay import Visit
from mlxnan.report.data import Fix, Frame, Hazard
from mlxnan.report.noise import Audited, Noise, Schedule, Stop, at
from mlxnan.sampling import assessment, earlier, keys, repeats, schedules, stops
from mlxnan.sampling.bench import Bench
from mlxnan.sampling.judge import Clock, Judge
from mlxnan.sampling.keys import Source
from mlxnan.sampling.rewriting import visits

# Of the evaluations that a line draws in. The last one is audited too, when the program ends.
_DUE = frozenset({1, 2, 3, *(4**power for power in range(1, 16))})
_MOST_USES = 4  # kinds of evaluation, such as training and validation, that are counted apart
_MOST_HELD = 4  # evaluations that may yet turn out to be a line's last
_MOST_ELEMENTS = 50_000_000  # a trial takes about 40 bytes for each
_OUT_OF_TIME = "the budget ended; raise --budget"

Use = tuple[Source, int]


@dataclass
class _Line:
    evaluations: int = 0
    problem: str | None = None
    hazard: Hazard | None = None
    fix: Fix | None = None

    @property
    def probability(self) -> float:
        return (self.hazard.probability or 0) if self.hazard else 0


class Audit:
    """`ready` is a block in which a graph can be replayed, and raises if it cannot be."""

    def __init__(self, budget: float, ready: Callable[[Graph], Iterator[None]]) -> None:
        self._budget = self._left = budget
        self._ready = contextmanager(ready)
        self._lines: dict[Source, _Line] = {}
        self._uses: dict[Source, Counter[int]] = {}
        self._last: dict[Window, set[Use]] = {}
        self._known: weakref.WeakKeyDictionary[Body, dict[object, list[Source]]]
        self._known = weakref.WeakKeyDictionary()
        self._repeats: dict[Source, Hazard | None] = {}
        self._schedules: dict[Frame | None, Schedule] = {}
        self._stops: dict[Source, Stop] = {}

    def see(self, window: Window) -> None:
        """Call with each healthy evaluation."""
        if not any(value.is_result for value in window.values):
            return
        graphs = [*earlier.links(window.graph).values(), window.graph]
        sources = (s for graph in graphs for node in graph.nodes for s in self._sources(node))
        for source in dict.fromkeys(sources):
            if source[0] != "stop_gradient":
                self._count(window, source)
            elif source not in self._stops:
                self._check_stop(window, source)

    def _sources(self, node: Node) -> list[Source]:
        """Its draws and stops. A long loop must not walk its compiled step every time."""
        if node.trace is None:
            return _sources_in(node)
        by_call = self._known.setdefault(node.trace.body, {})
        if node.site.stack not in by_call:
            by_call[node.site.stack] = _sources_in(node)
        return by_call[node.site.stack]

    def _count(self, window: Window, source: Source) -> None:
        line, uses = (
            self._lines.setdefault(source, _Line()),
            self._uses.setdefault(source, Counter()),
        )
        kind = len(window.graph.nodes)
        kind = kind if kind in uses or len(uses) < _MOST_USES else -1
        uses[kind] += 1
        for held in self._last.values():
            held.discard((source, kind))
        # Half of the budget is kept for lines that are yet to come, and for the last evaluations.
        has_time = self._left > self._budget / 2 or not line.evaluations
        if uses[kind] in _DUE and has_time and line.hazard is None:
            self._audit(window, source, sweeps=uses[kind] == 1)
        else:
            self._last.setdefault(window, set()).add((source, kind))
        self._last = dict([item for item in self._last.items() if item[1]][-_MOST_HELD:])

    def finish(self) -> tuple[tuple[Hazard, ...], tuple[Fix, ...], Noise]:
        while self._last:
            window, uses = self._last.popitem()
            for source in self._lines:
                if any(use[0] == source for use in uses):
                    self._audit(window, source, sweeps=True)
        lines = self._lines.items()
        risky = [line for _, line in lines if line.hazard]
        risky.sort(key=lambda line: -line.probability)
        hazards = [*(line.hazard for line in risky), *self._repeats.values()]
        fixes = [
            replace(line.fix, change=line.fix.change + at(line.hazard.frame) * (len(risky) > 1))
            for line in risky
            if line.fix and line.hazard
        ]
        noise = Noise(
            schedules=tuple(self._schedules.values()),
            stops=tuple(self._stops.values()),
            audited=tuple(Audited(*source, x.evaluations, x.problem) for source, x in lines),
        )
        return tuple(dict.fromkeys(filter(None, hazards))), tuple(fixes), noise

    @contextmanager
    def _spending(self, graph: Graph, doing: str) -> Iterator[Clock]:
        clock = Clock(time.monotonic() + self._left)
        try:
            clock.check()
            with progress.tracking(), self._ready(graph):
                progress.stage(doing)
                yield clock
        finally:
            self._left = max(clock.deadline - time.monotonic(), 0)

    def _audit(self, window: Window, source: Source, sweeps: bool) -> None:
        line = self._lines[source]
        try:
            with self._spending(window.graph, f"auditing {source[0]}{at(source[1])}") as clock:
                judge = Judge(window, earlier.with_draws(window.graph), {}, clock)
                judge.add_silent_faults()
                self._force(judge, source, sweeps)
        except OutOfTime:
            line.problem = _OUT_OF_TIME
        except Exception as error:  # a program may hold anything, and the audit never ends a run
            line.problem = _first_line(error)

    def _force(self, judge: Judge, source: Source, sweeps: bool) -> None:
        line, frame = self._lines[source], source[1]
        for node in walk(judge.graph.nodes):
            if compat.may_crash_on_other_values(node.op):
                raise ValueError(f"on other values, {node.op} may crash this MLX")
        bench = Bench(judge, lambda visit: keys.source_of(visit) == source)
        if not bench.size or frame is None:
            return
        if bench.size > _MOST_ELEMENTS:
            raise ValueError(f"it draws more than {_MOST_ELEMENTS:,} elements a step")
        dial = bench.first
        if self._repeats.get(source) is None and _calls(dial.visit) > 1:
            self._repeats[source] = repeats.among([dial.visit]).get(dial.visit)
        if bench.fails():
            raise ValueError("uncompiled, the step fails as it is")
        risk = assessment.assess(bench)
        line.evaluations += dial.can_force
        if not dial.can_force:
            line.problem = "it has no extremes to force, and was only rerun with other keys"
        if risk is not None and risk.probability > line.probability * 1.5:
            line.hazard, line.fix = assessment.hazard(bench, risk, frame), None  # if time ends
            line.hazard, line.fix = assessment.explain(bench, risk, frame)
        for schedule in schedules.sweep(bench, is_failing=False) if sweeps else ():
            self._schedules[schedule.frame] = schedule

    def _check_stop(self, window: Window, source: Source) -> None:
        graph = window.graph
        found = [v for v in visits(graph.nodes) if _is_ours(v.node) and keys.source_of(v) == source]
        if not found:
            return
        healthy = {v.var: mx.zeros(v.held.array.shape, mx.bool_) for v in window.values}
        path = stops.Path(Case(graph, healthy), found)
        try:
            doing = f"checking stop_gradient{at(source[1])}"
            with self._spending(graph, doing), Lab(self._left / 2) as lab:
                stop = path.check(lab, not stops.is_mlxs_own(found[0]))
        except Exception as error:
            reason = _OUT_OF_TIME if isinstance(error, OutOfTime) else _first_line(error)
            stop = Stop(source[1], path.is_compiled, None, problem=f"Not checked: {reason}.")
        self._stops[source] = stop


def _is_ours(node: Node) -> bool:
    return keys.is_noise(node) or stops.is_stop(node)


def _sources_in(node: Node) -> list[Source]:
    if not any(map(_is_ours, walk([node]))):
        return []
    return list(dict.fromkeys(keys.source_of(v) for v in visits([node]) if _is_ours(v.node)))


def _calls(visit: Visit) -> int:
    return max((v.node.trace.body.calls for v in visit.ancestry() if v.node.trace), default=0)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
