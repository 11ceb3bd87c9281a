"""Checks calls whose inputs were not kept. With no replay, the graph alone must judge an Inf."""

import weakref

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.diagnose.fault import without_origin
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Node, Trace, Var
from mlxnan.graph.walk import Visit, reads, walk, writes
from mlxnan.history.sources import CallHistory
from mlxnan.monitor.alarm import Alarm
from mlxnan.monitor.checked_call import CheckedCall, any_nonfinite
from mlxnan.origin import births
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.traces import CompiledFunction, LiveTrace
from mlxnan.replay.taps import Tap
from mlxnan.report.wording import Unknown


class NoInputsChecker:
    """The check under `keep_inputs=False`, which finds a fault but not its origin."""

    def __init__(self, compiled: CompiledFunction) -> None:
        self._compiled = compiled
        self._scanned: list[weakref.ref[mx.array]] = []  # known to be finite
        self._inputs_are_finite = True

    def look_at_inputs(self, args: Args, kwargs: Kwargs) -> None:
        """Scan the inputs that are new since the last call: an Inf that comes in may be a mask."""
        known = {id(reference()) for reference in self._scanned}
        operands = trees.arrays((args, kwargs, self._compiled.inputs))
        new = [x for x in operands if id(x) not in known]
        self._inputs_are_finite &= not any_nonfinite(new) if new else True
        # Not the arguments: a batch is often written in place.
        self._scanned = list(map(weakref.ref, trees.arrays(self._compiled.inputs)))

    def expect(self, outputs: list[mx.array]) -> None:
        """Count a call's outputs as scanned, until a scan finds them bad."""
        self._scanned += map(weakref.ref, outputs)

    def detect(
        self, traced: LiveTrace, outputs: list[mx.array], history: CallHistory
    ) -> Alarm | None:
        """Evaluate the last call, and return its alarm if a result is a fault."""
        call = CheckedCall(self._compiled, self._compiled.calls, traced, [], outputs)
        clean, self._inputs_are_finite = self._inputs_are_finite, True
        found = any_nonfinite(call.changed())
        if found or not clean:
            self._scanned = []
        if not found:
            return None
        evaluation, taint = call.evaluation(), _Taint(traced.trace)
        alarming = {}
        for i, value in zip(traced.changed, evaluation.values, strict=True):
            var, array = traced.trace.body.outputs[i], value.held.array
            if var in taint.allowed or not any_nonfinite([array]):
                continue
            any_inf = var in taint.objectives or (clean and var not in taint.harmless)
            mask = masks.bad(array) if any_inf else masks.nan(array)
            if mask.any() and var in taint.computed:
                alarming[value.var] = mask
        if not alarming:
            return None
        fault = without_origin(evaluation, alarming, call.when, Unknown.NOT_KEPT)
        return call.alarm(fault, None, history)


class _Taint:
    """For each value of a trace, what may have put a non-finite element into it."""

    def __init__(self, trace: Trace) -> None:
        constants = trace.frozen.inputs
        flags = checks.nonfinite([given.array for given in constants.values()])
        self.harmless = {var for var, flag in zip(constants, flags, strict=True) if flag}
        self.allowed: set[Var] = {var for var in self.harmless if constants[var].site.allowed}
        self.computed: set[Var] = set()
        self.objectives: set[Var] = set()
        for node in trace.frozen.nodes + trace.body.nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        inner, operands = list(walk([node])), reads(node)
        starts = (
            (self.harmless, any(map(births.may_write_inf, inner))),
            (self.allowed, any(n.site.allowed for n in inner)),
            (self.computed, ops.display_name(node) not in ops.MOVES or _narrows(node)),
        )
        for found, starts_here in starts:
            if starts_here or not found.isdisjoint(operands):
                found.update(writes(node))
        taps = (Tap(var, "output", Visit(node), i) for i, var in enumerate(node.outputs))
        self.objectives.update(tap.var for tap in taps if tap.objective)


def _narrows(node: Node) -> bool:
    """Return whether the op casts to float16, which can overflow."""
    dtypes = [[var.dtype == mx.float16 for var in side] for side in (node.inputs, node.outputs)]
    return any(dtypes[1]) and not all(dtypes[0])
