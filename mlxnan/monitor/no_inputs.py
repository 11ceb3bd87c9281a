"""Checks calls whose inputs were not kept. With no replay, the graph alone must judge an Inf."""

import weakref
from typing import Any

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose.fault import without_origin
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Body, Graph, Node, Trace, Var
from mlxnan.graph.walk import Visit, reads, walk, writes
from mlxnan.history.sources import CallHistory
from mlxnan.monitor.alarm import Alarm, sound
from mlxnan.monitor.checked_call import CheckedCall, alarm_for_nan, any_nonfinite, when_of
from mlxnan.monitor.kept_results import KeptResults
from mlxnan.monitor.last_calls import note_a_blow_up_later
from mlxnan.monitor.policy import Policy
from mlxnan.origin import births
from mlxnan.origin.gradient_overflow import loss_scaling
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.traces import CompiledFunction, LiveTrace
from mlxnan.replay.taps import Tap
from mlxnan.report.wording import Unknown


class NoInputsChecker:
    """The check under `keep_inputs=False`, which finds a fault but not its origin."""

    def __init__(self, compiled: CompiledFunction, policy: Policy) -> None:
        self._compiled, self._policy = compiled, policy
        self._history = CallHistory(note_a_blow_up_later)
        self._scanned: list[weakref.ref[mx.array]] = []  # known to be finite
        self._inputs_are_finite, self._has_missing_values = True, False
        self._kept: KeptResults | None = None  # of the calls since the last check
        self._taints: WeakKeys[Body, _Taint] = WeakKeys()

    def look_at_inputs(self, args: Args, kwargs: Kwargs) -> None:
        """Scan the inputs that are new since the last call: an Inf that comes in may be a mask."""
        known = {id(reference()) for reference in self._scanned}
        arguments = trees.arrays((args, kwargs))
        if self._kept is not None:
            self._kept.reduce_large(arguments)
        new = [x for x in arguments + trees.arrays(self._compiled.inputs) if id(x) not in known]
        if new and any_nonfinite(new):
            self._inputs_are_finite = False
            self._has_missing_values |= checks.any_nan([x for x in arguments if id(x) not in known])
        # Not the arguments: a batch is often written in place.
        self._scanned = list(map(weakref.ref, trees.arrays(self._compiled.inputs)))

    def see(self, traced: LiveTrace | None, result: Any, is_due: bool) -> None:
        """Take the result of a call. If it `is_due`, check it and the calls since the last."""
        outputs = trees.arrays((result, self._compiled.outputs))
        self._scanned += map(weakref.ref, outputs)  # until a scan finds them bad
        if traced is None:
            return
        traced.exchanges.results = []
        if not is_due:
            returned = trees.arrays(result)
            if not self._inputs_are_finite:  # a NaN that is only passed on is no fault
                computed = self._taint(traced.trace).computed
                pairs = zip(returned, traced.trace.body.outputs, strict=False)
                returned = [array for array, var in pairs if var in computed]
            self._kept = self._kept or KeptResults(by_magnitude=True)
            self._kept.add(returned)
            return
        kept, self._kept = self._kept, None
        earlier = self._of_earlier_calls(kept, None, self._compiled.calls - 1)
        sound(self._detect(traced, outputs) or earlier, [self._policy])
        self._history.note(self._compiled.calls, traced.trace, outputs)

    def check_last_calls(self) -> None:
        """Check the calls since the last check, for no further one is to come."""
        kept, self._kept = self._kept, None
        alarm = self._of_earlier_calls(kept, self._compiled.outputs, self._compiled.calls)
        sound(alarm, [self._policy])

    def _taint(self, trace: Trace) -> "_Taint":
        if trace.body not in self._taints:
            self._taints[trace.body] = _Taint(trace)
        return self._taints[trace.body]

    def _of_earlier_calls(self, kept: KeptResults | None, state: Any, last: int) -> Alarm | None:
        """Return the alarm for a NaN in unchecked results, unless the program may mean it."""
        if kept is None or (traced := self._compiled.last) is None:
            return None
        results, arrays, trace = kept.arrays(), trees.arrays(state), traced.trace
        if not any_nonfinite(results + arrays) or (taint := self._taint(trace)).allowed:
            return None
        if taint.scaled:
            results = []
        elif self._has_missing_values:
            results = [array for array in kept.small if array.size == 1]
        made = dict(zip(trace.output_names, trace.body.outputs, strict=True))
        named = zip(trees.names(state, "state"), arrays, strict=True)
        computed = {name: array for name, array in named if made.get(name) in taint.computed}
        names = ["output"] * len(results) + list(computed)
        when = f"the calls up to {when_of(self._compiled, last)}"
        return alarm_for_nan(names, [*results, *computed.values()], when, Unknown.NOT_KEPT)

    def _detect(self, traced: LiveTrace, outputs: list[mx.array]) -> Alarm | None:
        """Evaluate the last call, and return its alarm if a result is a fault."""
        call = CheckedCall(self._compiled, self._compiled.calls, traced, [], outputs)
        clean, has_missing_values = self._inputs_are_finite, self._has_missing_values
        self._inputs_are_finite, self._has_missing_values = True, False
        found = any_nonfinite(call.changed())
        if found or not clean:
            self._scanned = []
        if not found:
            return None
        evaluation, taint = call.evaluation(), self._taint(traced.trace)
        alarming = {}
        for i, value in zip(traced.changed, evaluation.values, strict=True):
            var, array = traced.trace.body.outputs[i], value.held.array
            if var in taint.allowed or not any_nonfinite([array]):
                continue
            is_returned = traced.trace.output_names[i].startswith("output")
            any_inf = var in taint.objectives or (clean and var not in taint.harmless)
            mask = masks.bad(array) if any_inf else masks.nan(array)
            if is_returned and var in taint.scaled:  # for the loss scaler to test
                mask = masks.nan(array) & (var not in taint.gradients)
            elif is_returned and has_missing_values and var not in taint.objectives:
                mask &= mask.all()
            if mask.any() and var in taint.computed:
                alarming[value.var] = mask
        if not alarming:
            return None
        fault = without_origin(evaluation, alarming, call.when, Unknown.NOT_KEPT)
        return call.alarm(fault, None, self._history)


class _Taint:
    """For each value of a trace, what may have put a non-finite element into it."""

    def __init__(self, trace: Trace) -> None:
        constants = trace.frozen.inputs
        flags = checks.nonfinite([given.array for given in constants.values()])
        self.harmless = {var for var, flag in zip(constants, flags, strict=True) if flag}
        self.allowed: set[Var] = {var for var in self.harmless if constants[var].site.allowed}
        self.computed: set[Var] = set()
        self.objectives: set[Var] = set()
        self.scaled: set[Var] = set()  # by the factor of a loss scaler
        self.gradients: set[Var] = set()
        for node in trace.frozen.nodes + trace.body.nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        inner, operands = list(walk([node])), reads(node)
        starts = (
            (self.harmless, any(map(births.may_write_inf, inner))),
            (self.allowed, any(n.site.allowed for n in inner)),
            (self.scaled, bool(loss_scaling(Graph({}, [node])))),
            (self.gradients, False),
            (self.computed, ops.display_name(node) not in ops.MOVES or _narrows(node)),
        )
        for found, starts_here in starts:
            if starts_here or not found.isdisjoint(operands):
                found.update(writes(node))
        taps = [Tap(var, "output", Visit(node), i) for i, var in enumerate(node.outputs)]
        self.gradients.update(tap.var for tap in taps if tap.objective == "gradient")
        self.objectives.update(tap.var for tap in taps if tap.objective)


def _narrows(node: Node) -> bool:
    """Return whether the op casts to float16, which can overflow."""
    dtypes = [[var.dtype == mx.float16 for var in side] for side in (node.inputs, node.outputs)]
    return any(dtypes[1]) and not all(dtypes[0])
