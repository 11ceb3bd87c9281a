"""Keeps a bounded history of healthy calls or evaluations, for the report of a later one."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import contained
from mlxnan.failures import warn_once
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Body, Evaluation, Graph, Node, Trace, Var
from mlxnan.graph.ops import GRADS
from mlxnan.report.report import Report
from mlxnan.report.sections.history import Growth, History, Point, Series
from mlxnan.report.words import location

Named = Iterable[tuple[str, mx.array]]

MOST_SCALARS = 8  # of one call
_RECENT = 64  # calls whose scalars are all kept
_MOST_SAMPLES = 64  # calls whose magnitudes are kept, however old
# A sample costs a tiny step several calls' time, so few are taken while the scalars hold still.
_LONGEST_GAP = 128
_MOST_ARRAYS = 8  # in a report
# Divergence is growth by this factor, to at least this size.
_FACTOR, _LARGE = 30, 1000


class HistoryLog:
    """The scalars of recent calls, and the magnitudes of ever sparser older ones."""

    def __init__(self, unit: Literal["call", "evaluation"] = "call") -> None:
        self._unit = unit
        self._recent: deque[tuple[int, list[str], list[Any]]] = deque(maxlen=_RECENT)
        self._samples: list[Point] = []
        self._peaks: dict[str, float] = {}
        self._gap = self._countdown = 1
        self._ceiling = 0.0  # a scalar above it has doubled since the last sample

    def note(self, at: int, names: list[str], scalars: list[Any]) -> bool:
        """Add a call's scalar results. True if it is time for a `sample` of that call."""
        self._recent.append((at, names, scalars))
        self._countdown -= 1
        for value in scalars:
            if self._ceiling < abs(value) < math.inf:
                return True
        return self._countdown <= 0

    def sample(self, arrays: Named) -> None:
        """Measure the arrays of the call that was noted last."""
        at, names, scalars = self._recent[-1]
        point = Point(at, _finite(zip(names, scalars, strict=True)), _magnitudes(arrays))
        # Against its peak, because a momentum swings widely from one sample to the next.
        peaks = {name: self._peaks.get(name, x) for name, x in point.magnitudes.items()}
        is_growing = any(x > 4 * peaks[name] for name, x in point.magnitudes.items())
        self._peaks |= {name: max(x, peaks[name]) for name, x in point.magnitudes.items()}
        self._gap = max(self._gap // 4, 2) if is_growing else min(2 * self._gap, _LONGEST_GAP)
        self._countdown = self._gap
        # It sinks slowly, or a noisy loss would pass it again and again.
        self._ceiling = max([self._ceiling * 0.9, *(2 * abs(x) for x in point.scalars.values())])
        self._samples.append(point)
        if len(self._samples) > _MOST_SAMPLES:
            del self._samples[_most_crowded([sample.at for sample in self._samples])]

    def add_to(self, report: Report, at: int, before: Callable[[], Named]) -> Report:
        """Add the history to the report of call `at`. `before` gives what that started from."""
        with contained("the history"):
            if len(points := self._points(at, before)) > 1:
                return report.with_section(self._history(at, points))
        return report

    def _points(self, failed_at: int, before: Callable[[], Named]) -> list[Point]:
        recent = [Point(at, _finite(zip(n, x, strict=True)), {}) for at, n, x in self._recent]
        points: dict[int, Point] = {}
        for new in self._samples + recent:  # the outputs of one call may be evaluated apart
            old = points.get(new.at, new)
            both = {**old.scalars, **new.scalars}, {**old.magnitudes, **new.magnitudes}
            points[new.at] = Point(new.at, *both)
        earlier = [points[at] for at in sorted(points) if at < failed_at]
        if earlier and not earlier[-1].magnitudes:
            earlier[-1] = replace(earlier[-1], magnitudes=_magnitudes(before()))
        return [point for point in earlier if point.scalars or point.magnitudes]

    def _history(self, failed_at: int, points: list[Point]) -> History:
        whole = History(self._unit, failed_at, tuple(points))
        series, sampled = whole.series(), {point.at for point in self._samples}
        grown = filter(None, (_growth(name, values, sampled) for name, values in series.items()))
        growth = sorted(grown, key=lambda g: (g.since, -g.after / g.before))
        scalars = {name for point in points for name in point.scalars}
        largest = sorted(series, key=lambda name: -series[name][-1][1])
        arrays = [name for name in [g.name for g in growth] + largest if name not in scalars]
        shown = list(dict.fromkeys(arrays))[:_MOST_ARRAYS]
        kept = ({n: p.magnitudes[n] for n in shown if n in p.magnitudes} for p in points)
        points = [replace(p, magnitudes=some) for p, some in zip(points, kept, strict=True)]
        # The first array and the first scalar to grow are reported. The rest follow from them.
        first = {g.name in scalars: g for g in reversed(growth)}.values()
        return replace(whole, points=tuple(points), growth=tuple(g for g in growth if g in first))


def is_scalar(array: mx.array) -> bool:
    """Return whether an array is one float, as a loss is."""
    return bool(array.size == 1 and mx.issubdtype(array.dtype, mx.floating))


def _finite(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    return {name: value for name, value in values if math.isfinite(value)}


def _magnitudes(arrays: Named) -> dict[str, float]:
    found = {}
    for name, array in arrays:
        counts = checks.statistics(array)
        if counts.finite_min is not None and counts.finite_max is not None:
            found[name] = float(max(abs(counts.finite_min), abs(counts.finite_max)))
    return found


def _most_crowded(times: list[int]) -> int:
    """Return the position whose removal leaves the smallest gap for its age. Both ends stay."""
    inner = range(1, len(times) - 1)
    return min(inner, key=lambda i: (times[i + 1] - times[i - 1]) / (times[-1] - times[i] + 1))


def _growth(name: str, series: Series, sampled: set[int]) -> Growth | None:
    until, after = series[-1]
    if abs(after) < _LARGE:
        return None
    # The recent calls are left out of what is usual, as they may all be part of the growth.
    history = [(at, abs(value)) for at, value in series if at in sampled and value]
    # Healthy weights drift too. Beside a steep rise, a wider drift still counts as usual.
    least = min((size for _, size in history), default=abs(after))
    drift = min(max((abs(after) / least) ** 0.05, 2), 10)
    for since, before in reversed(series):
        earlier = [size for at, size in history if at <= since]
        if before and (not earlier or abs(before) <= drift * statistics.median(earlier)):
            break
    else:
        return None
    # A running total grows with the number of calls, and is healthy.
    if abs(after / before) < max(_FACTOR, 4 * until / since):
        return None
    return Growth(name, since, before, until, after)


_MOST_FUNCTIONS = 16


class CallHistory:
    """The history of one compiled function. Arrays go by their place in its output and state."""

    def __init__(self) -> None:
        self._log = HistoryLog()
        self._body: Body | None = None
        self._positions: list[int] = []
        self._names: list[str] = []

    def note(self, number: int, trace: Trace, outputs: list[mx.array]) -> None:
        """Log a call whose outputs are evaluated. This is on the hot path of a guard."""
        try:
            if trace.body is not self._body:
                self._find_scalars(trace, outputs)
            scalars = [outputs[i].item() for i in self._positions]
            if self._log.note(number, self._names, scalars):
                self._log.sample((trace.output_names[i], outputs[i]) for i in _computed(trace))
        except Exception as error:
            warn_once("the history", error)

    def add_to(self, report: Report, number: int, trace: Trace, operands: list[mx.array]) -> Report:
        """Return the report of call `number` with its history."""
        return self._log.add_to(report, number, lambda: _state(trace, operands))

    def _find_scalars(self, trace: Trace, outputs: list[mx.array]) -> None:
        returned = [i for i, name in enumerate(trace.output_names) if name.startswith("output")]
        fixed = [i for i in returned if not (trace.shapeless and outputs[i].ndim)]
        self._positions = [i for i in fixed if is_scalar(outputs[i])][:MOST_SCALARS]
        self._body, self._names = trace.body, [trace.output_names[i] for i in self._positions]


def _computed(trace: Trace) -> list[int]:
    params = set(trace.body.params)
    outputs = enumerate(trace.body.outputs)
    return [i for i, var in outputs if var not in params and _is_float(var)]


def _state(trace: Trace, operands: Sequence[mx.array | None]) -> Named:
    """Return the operands that a call replaces, which the call before left there."""
    changing = {trace.output_names[i] for i in _computed(trace)}
    named = zip(trace.body.names.values(), operands, strict=False)
    return [(name, array) for name, array in named if name in changing and array is not None]


def _is_float(var: Var) -> bool:
    return bool(mx.issubdtype(var.dtype, mx.floating))


class EvaluationHistory:
    """The history under `watch` or `bisect`. It reads only what is evaluated already.

    A compiled function whose own outputs are results is followed by call. In other evaluations a
    scalar goes by the line that computed it, and the arrays are the weights being trained.
    """

    def __init__(self) -> None:
        self._eager = HistoryLog("evaluation")
        self._compiled: dict[str, HistoryLog] = {}

    def note(self, evaluation: Evaluation, number: int) -> None:
        """Log an evaluation that has run."""
        try:
            if (call := _main_call(evaluation)) is not None:
                self._note_call(call, evaluation)
            else:
                self._note_eager(evaluation, number)
        except Exception as error:
            warn_once("the history", error)

    def add_to(self, report: Report, evaluation: Evaluation, number: int) -> Report:
        """Return the report of evaluation `number` with its history."""
        if (call := _main_call(evaluation)) is None:
            return self._eager.add_to(report, number, lambda: _trained_weights(evaluation.graph))
        if (log := self._compiled.get(call.options["name"])) is None:
            return report
        trace, operands = call.trace, [_evaluated(evaluation.graph, var) for var in call.inputs]
        assert trace is not None
        return log.add_to(report, call.options["call"], lambda: _state(trace, operands))

    def _note_call(self, call: Node, evaluation: Evaluation) -> None:
        assert call.trace is not None
        name = call.options["name"]
        log = self._compiled[name] = self._compiled.get(name) or HistoryLog()
        if len(self._compiled) > _MOST_FUNCTIONS:
            del self._compiled[next(iter(self._compiled))]
        names = dict(zip(call.outputs, call.trace.output_names, strict=True))
        floats = (v for v in evaluation.values if v.var in names and _is_float(v.var))
        arrays = {names[value.var]: value.held.array for value in floats}
        scalars = [n for n, x in arrays.items() if n.startswith("output") and is_scalar(x)]
        scalars = scalars[:MOST_SCALARS]
        if log.note(call.options["call"], scalars, [arrays[n].item() for n in scalars]):
            log.sample(arrays.items())

    def _note_eager(self, evaluation: Evaluation, number: int) -> None:
        found = {v.var: v.held.array for v in evaluation.values if is_scalar(v.held.array)}
        scalars: dict[str, float] = {}
        for node in reversed(evaluation.graph.nodes) if found else ():
            first = node.outputs[0] if node.outputs else None
            if first in found and node.site.stack and not node.site.stack[-1].in_mlx:
                line = location(node.site.stack[-1])
                scalars.setdefault(f"the value at {line}", found[first].item())
            elif first in found and node.op == "value_and_grad":
                scalars.setdefault("the loss", found[first].item())
            if len(scalars) == MOST_SCALARS:
                break
        is_wanted = scalars or any(node.op in GRADS for node in evaluation.graph.nodes)
        if is_wanted and self._eager.note(number, list(scalars), list(scalars.values())):
            self._eager.sample(_trained_weights(evaluation.graph))


def _main_call(evaluation: Evaluation) -> Node | None:
    results = {value.var for value in evaluation.values if value.is_result}
    for node in reversed(evaluation.graph.nodes):
        is_counted = node.trace is not None and node.options.get("call") is not None
        if is_counted and not node.site.module and not results.isdisjoint(node.outputs):
            return node
    return None


def _trained_weights(graph: Graph) -> Named:
    trained = [var for node in graph.nodes if node.op in GRADS for var in node.inputs]
    weights = Names(graph).weights if trained else {}
    for var in trained:
        if var in weights and (array := _evaluated(graph, var)) is not None:
            module, attribute = weights[var]
            yield module.name(attribute), array


def _evaluated(graph: Graph, var: Var) -> mx.array | None:
    given = graph.inputs.get(var)
    return given.array if given is not None and given.source == "earlier" else None
