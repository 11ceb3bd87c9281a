"""A call of a guarded function, outside any recording, with its inputs still at hand."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.diagnose import detect, first_report, saved_capture
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.failures import warn_once
from mlxnan.graph import devices, trees
from mlxnan.graph.construct import new_node
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Evaluation, Graph, Input, Site, Value, Var
from mlxnan.history.sources import CallHistory
from mlxnan.monitor.policy import Policy
from mlxnan.record import sites
from mlxnan.record.compiled import attach
from mlxnan.record.recorder import failsafe
from mlxnan.record.traces import CompiledFunction, LiveTrace
from mlxnan.report.report import Report

# The marks of non-finite outputs, for when one comes back as an input of any guarded call.
_marks: dict[int, tuple[weakref.ref[Any], mx.array, tuple[Any, ...]]] = {}


class CheckedCall(NamedTuple):
    compilation: CompiledFunction
    number: int
    traced: LiveTrace
    operands: list[mx.array]
    outputs: list[mx.array]
    made_trace: bool = False
    received: Sequence[Input] = ()  # by its collectives

    def changed(self) -> list[mx.array]:
        """Evaluates the call. Only what it computed can have become bad."""
        outputs = self.outputs
        (devices.evaluate if self.traced.has_float64 else mx.eval)(outputs)
        return [outputs[i] for i in self.traced.changed]

    @property
    def when(self) -> str:
        return when_of(self.compilation, self.number)

    def examine(self, policy: Policy, history: CallHistory) -> Report | None:
        evaluation = self.evaluation()
        effort = DiagnosisOptions(on_origin=policy.announce)
        report = detect.examine(evaluation, self.when, policy.is_new, effort)
        for value in evaluation.values:
            _keep_marks(value.held.array, value.held.provenance)
        if report is None:
            return None
        report = history.add_to(report, self.number, self.traced.trace, self.operands)
        return saved_capture.save_capture(report, evaluation, policy.capture, effort.budget)

    def evaluation(self) -> Evaluation:
        here, trace = failsafe(sites.here)(), self.traced.trace
        site = here[0] if here else Site()
        inputs = {
            Var(x.dtype, x.shape): Input(x, "given", site, provenance=_marks_of(x))
            for x in self.operands
        }
        inputs |= {Var(held.array.dtype): held for held in self.received}
        node = new_node("compile", list(inputs), [Var(x.dtype) for x in self.outputs])
        node.site, node.options = site, {"name": trace.name, "call": self.number}
        attach(node, trace)
        node.options["made_trace"] = self.made_trace  # later calls may have used it since
        values = [
            Value(node.outputs[i], Input(self.outputs[i], "earlier"), True, trace.output_names[i])
            for i in self.traced.changed
        ]
        graph = Graph(trace.frozen.inputs | inputs, [*trace.frozen.nodes, node])
        return Evaluation(graph, values, list(node.outputs))


def when_of(compilation: CompiledFunction, number: int) -> str:
    return f"call {number:,} of {compilation.name}()"


def nan_report(names: list[str], outputs: list[mx.array], when: str) -> Report | None:
    """For a call that could not be recorded."""
    named = zip(names, outputs, strict=True)
    values = [Value(Var(x.dtype), Input(x, "earlier"), True, name) for name, x in named]
    alarming = {v.var: mask for v in values if (mask := masks.nan(v.held.array)).any()}
    if not alarming:
        return None
    report = first_report.report_without_origin(Evaluation(Graph({}, []), values), alarming, when)
    return replace(report, why="The function was not recorded, so the call cannot be replayed.")


def any_nonfinite(arrays: list[mx.array]) -> bool:
    try:
        return True in checks.nonfinite(arrays)
    except Exception as error:
        warn_once("the scan", error)
        return False


def carry_marks(call: CheckedCall) -> None:
    """State that a call does not change still comes back as new Python objects."""
    if _marks:
        for output, source in call.traced.passed_through.items():
            give_marks(call.outputs[output], call.operands[source])


def copies_with_marks(arrays: Sequence[mx.array]) -> list[mx.array]:
    """Safe from a later `x[i] = ...` of the program's."""
    copies = list(map(trees.snapshot, arrays))
    if _marks:
        for copy, array in zip(copies, arrays, strict=True):
            give_marks(copy, array)
    return copies


def give_marks(array: mx.array, twin: mx.array) -> None:
    _keep_marks(array, _marks_of(twin))


def _keep_marks(array: mx.array, provenance: tuple[Any, ...]) -> None:
    if provenance:
        key = id(array)
        _marks[key] = weakref.ref(array, partial(_marks.pop, key)), array.__copy__(), provenance


def _marks_of(array: mx.array) -> tuple[Any, ...]:
    if id(array) not in _marks:
        return ()
    _, as_marked, provenance = _marks[id(array)]
    now, then = Dag([array, as_marked]).names
    return provenance if now == then else ()  # or else the program has updated it in place
