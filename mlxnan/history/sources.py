"""Chooses what goes into a history: from a guard's calls, or from a monitor's evaluations."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from mlxnan.failures import warn_once
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Body, Evaluation, Graph, Node, Trace, Var
from mlxnan.graph.ops import GRADS
from mlxnan.history.call_training import CallTraining
from mlxnan.history.evaluation_training import EvaluationTraining
from mlxnan.history.log import MOST_SCALARS, HistoryLog, Named, is_scalar
from mlxnan.report.report import Report
from mlxnan.report.words import location

_MOST_FUNCTIONS = 16


class CallHistory:
    """The history of one compiled function. Arrays go by their place in its output and state."""

    def __init__(self, follow_up: Callable[[CallTraining], object] = id) -> None:
        """`follow_up` is called at the first sign of a divergence, and what it returns is kept."""
        self._log, self.training = HistoryLog(), CallTraining()
        self._follow_up = follow_up
        self._following_up: object = None
        self._body: Body | None = None
        self._positions: list[int] = []
        self._names: list[str] = []

    def note(
        self, number: int, trace: Trace, outputs: list[mx.array], operands: Sequence[mx.array] = ()
    ) -> None:
        """Log a call whose outputs are evaluated. This is on the hot path of a guard."""
        try:
            if trace.body is not self._body:
                self._find_scalars(trace, outputs)
            scalars = [outputs[i].item() for i in self._positions]
            if self._log.note(number, self._names, scalars):
                self._log.sample((trace.output_names[i], outputs[i]) for i in _computed(trace))
            if self.training.note(number, trace, operands, outputs) and not self._following_up:
                self._following_up = self._follow_up(self.training)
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
        self._compiled: dict[tuple[str, int], HistoryLog] = {}
        self.training = EvaluationTraining()

    def note(self, evaluation: Evaluation, number: int) -> None:
        """Log an evaluation that has run."""
        try:
            if (call := _main_call(evaluation)) is not None:
                self._note_call(call, evaluation)
            else:
                self._note_eager(evaluation, number)
            self.training.note(evaluation)
        except Exception as error:
            warn_once("the history", error)

    def add_to(self, report: Report, evaluation: Evaluation, number: int) -> Report:
        """Return the report of evaluation `number` with its history."""
        if (call := _main_call(evaluation)) is None:
            return self._eager.add_to(report, number, lambda: _trained_weights(evaluation.graph))
        log = self._log_of(call, evaluation.graph)
        trace, operands = call.trace, [_evaluated(evaluation.graph, var) for var in call.inputs]
        assert trace is not None
        return log.add_to(report, call.options["call"], lambda: _state(trace, operands))

    def _log_of(self, call: Node, graph: Graph) -> HistoryLog:
        """Return the log of a call's function. In a sweep, a new one may get an old one's id."""
        assert call.trace is not None
        key = call.options["name"], call.trace.function_id
        log = self._compiled.pop(key, None) or HistoryLog()
        if call.options["call"] < log.last and _has_first_call(graph, key[0]):
            log = HistoryLog()
        self._compiled[key] = log  # the last is the one that was called last
        if len(self._compiled) > _MOST_FUNCTIONS:
            del self._compiled[next(iter(self._compiled))]
        return log

    def _note_call(self, call: Node, evaluation: Evaluation) -> None:
        assert call.trace is not None
        log = self._log_of(call, evaluation.graph)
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


def _has_first_call(graph: Graph, name: str) -> bool:
    return any(n.options.get("call") == 1 and n.options["name"] == name for n in graph.nodes)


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
