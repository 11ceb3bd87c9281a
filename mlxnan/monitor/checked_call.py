"""A call of a guarded function, outside any recording, with its inputs still at hand."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.compact import free_all_nan
from mlxnan.containment import contained
from mlxnan.diagnose import aftermath
from mlxnan.diagnose.detect import detect
from mlxnan.diagnose.early_origin import Tell
from mlxnan.diagnose.fault import Fault, results_with_nan, without_origin
from mlxnan.failures import warn_once
from mlxnan.graph import devices
from mlxnan.graph.construct import new_node
from mlxnan.graph.nodes import Evaluation, Graph, Input, Site, Use, Value, Var
from mlxnan.history.sources import CallHistory
from mlxnan.history.training_steps import gradients_in_trace
from mlxnan.monitor import array_provenance
from mlxnan.monitor.alarm import Alarm
from mlxnan.monitor.slice_writes import SliceWrites
from mlxnan.record import sites
from mlxnan.record.compiled import attach
from mlxnan.record.recorder import failsafe
from mlxnan.record.state_snapshot import Snapshot
from mlxnan.record.traces import CompiledFunction, LiveTrace
from mlxnan.report.wording import Unknown


class CheckedCall(NamedTuple):
    """One call, with the arrays that went in and the lazy ones that came out."""

    compiled: CompiledFunction
    number: int
    traced: LiveTrace
    operands: list[mx.array]
    outputs: list[mx.array]
    made_trace: bool = False
    received: Sequence[Input] = ()  # by its collectives

    def changed(self) -> list[mx.array]:
        """Evaluate the call, and return the outputs that it computed, unless they proved finite."""
        outputs, traced = self.outputs, self.traced
        changed = list(map(outputs.__getitem__, traced.changed))
        if traced.is_scanned_lazily and (flags := checks.lazy_flags(changed)) is not None:
            mx.eval(outputs, flags)
            return changed if any(any(each.tolist()) for each in flags) else []
        (devices.evaluate if traced.has_float64 else mx.eval)(outputs)
        if traced.is_scanned_lazily is None:
            is_plain = not (traced.has_float64 or traced.trace.shapeless or traced.exchanges.listed)
            traced.is_scanned_lazily = is_plain and checks.gains_by_lazy_flags(changed)
        return changed

    def changed_in_place(self, writes: SliceWrites, before: Snapshot) -> list[mx.array]:
        """Do as `changed`, but of an array that is only written in slices, hold and give those."""
        if not writes.arrays or (self.made_trace and writes.may_fail_at_first):
            return self.changed()
        if any(array_provenance.of(self.operands[each.operand]) for each in writes.arrays):
            return self.changed()  # so that the new array gets that provenance
        slices = writes.release(self.operands, self.outputs, before)
        parts = [part for i in self.traced.changed for part in slices.get(i, [self.outputs[i]])]
        devices.evaluate(self.outputs + parts)
        return parts

    @property
    def when(self) -> str:
        return when_of(self.compiled, self.number)

    def detect(
        self, history: CallHistory, tell: Tell | None = None, is_undone: bool = False
    ) -> Alarm | None:
        """Return the alarm of the evaluated call, if a result is a fault.

        If a call with a fault `is_undone`, the memory of its spoiled state goes to the experiments.
        """
        evaluation = self.evaluation()
        fault = detect(evaluation, self.when, tell)
        if is_undone and fault is not None and fault.suspicion is None:
            state = [v for v in evaluation.values if (v.name or "").startswith("state")]
            with contained("freeing the spoiled state"):
                free_all_nan([value.held.array for value in state])
        for value in evaluation.values:
            array_provenance.attach(value.held.array, value.held.provenance)
        return self.alarm(fault, evaluation, history) if fault else None

    def alarm(self, fault: Fault, evaluation: Evaluation | None, history: CallHistory) -> Alarm:
        """Return the alarm for a fault of this call."""
        call = self.number, self.traced.trace, self.operands
        training = partial(history.training.run, *call, self.outputs)
        return Alarm(fault, evaluation, lambda report: history.add_to(report, *call), training)

    def inherits_from_weights(self, is_reported: Callable[[Hashable], bool]) -> bool:
        """Return whether it trains a weight that a reported fault has ruined, and pass that on."""
        trace = self.traced.trace
        positions = (i for each in gradients_in_trace(trace.body, trace.name) for i in each.weights)
        parts = (
            p for i in positions if i is not None for p in array_provenance.of(self.operands[i])
        )
        part = next((part for part in parts if is_reported(part.origin.place.key)), None)
        if part is not None:
            changed = self.changed()
            for array in itertools.compress(changed, checks.nonfinite(changed)):
                array_provenance.attach(array, (aftermath.inherited(part, array),))
        return part is not None

    def carry_provenance(self) -> None:
        """Pass provenance on to state that the call leaves alone, but returns as new objects."""
        if array_provenance.is_in_use():
            for output, source in self.traced.passed_through.items():
                array_provenance.share(self.outputs[output], self.operands[source])

    def evaluation(self) -> Evaluation:
        """Return the call as an evaluation of one `compile` node."""
        here, trace = failsafe(sites.here)(), self.traced.trace
        site = here[0] if here else Site()
        inputs = {
            Var(x.dtype, x.shape): Input(x, "given", site, provenance=array_provenance.of(x))
            for x in self.operands
        }
        inputs |= {Var(given.array.dtype): given for given in self.received}
        node = new_node("compile", list(inputs), [Var(x.dtype) for x in self.outputs])
        node.site, node.options = site, {"name": trace.name, "call": self.number}
        attach(node, trace)
        node.options["made_trace"] = self.made_trace  # later calls may have used it since
        values = [
            Value(node.outputs[i], Input(self.outputs[i], "earlier"), True, trace.output_names[i])
            for i in self.traced.changed
        ]
        graph = Graph(trace.frozen.inputs | inputs, [*trace.frozen.nodes, node])
        return Evaluation(graph, values, list(node.outputs), use=Use.RETURN)


def when_of(compiled: CompiledFunction, number: int) -> str:
    """Return words such as "call 3 of step()"."""
    return f"call {number:,} of {compiled.name}()"


def alarm_for_nan(
    names: list[str], outputs: list[mx.array], when: str, unknown: Unknown
) -> Alarm | None:
    """Return the alarm for outputs that cannot be replayed, where only NaN is surely a fault."""
    named = zip(names, outputs, strict=True)
    values = [Value(Var(x.dtype), Input(x, "earlier"), True, name) for name, x in named]
    alarming = {value.var: masks.nan(value.held.array) for value in results_with_nan(values)}
    if not alarming:
        return None
    return Alarm(without_origin(Evaluation(Graph({}, []), values), alarming, when, unknown))


def any_nonfinite(arrays: list[mx.array], are_evaluated: bool = False) -> bool:
    """Return whether an array holds a NaN or an Inf. If the scan fails, warn and return False."""
    try:
        return checks.any_nonfinite(arrays) if are_evaluated else True in checks.nonfinite(arrays)
    except Exception as error:
        warn_once("the scan", error)
        return False
