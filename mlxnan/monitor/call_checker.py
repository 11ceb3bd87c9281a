"""Checks each call of a guarded function, and does what `on_nan` asks: raise, undo or go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlxnan import checks, compat
from mlxnan.containment import contained
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose import silent_faults
from mlxnan.diagnose.fault import Suspicion
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Body, Call, Evaluation, Trace, Use
from mlxnan.history.sources import CallHistory
from mlxnan.monitor.alarm import Alarm, sound, teller
from mlxnan.monitor.checked_call import CheckedCall, alarm_for_nan, any_nonfinite, when_of
from mlxnan.monitor.every_n import UncheckedCalls
from mlxnan.monitor.index_arguments import IndexArguments
from mlxnan.monitor.last_calls import note_a_blow_up_later
from mlxnan.monitor.monitor import Monitor
from mlxnan.monitor.policy import Policy
from mlxnan.monitor.skip_calls import CallSkipper, SkipPolicy, placeholder_for
from mlxnan.monitor.slice_writes import LEAST_BYTES, SliceWrites
from mlxnan.monitor.suspects import OF_AN_ORIGIN, Suspect
from mlxnan.record import evaluations
from mlxnan.record.calls import start_record
from mlxnan.record.state import paused
from mlxnan.record.state_snapshot import Snapshot
from mlxnan.record.traces import CompiledFunction
from mlxnan.report import wording
from mlxnan.report.wording import Unknown
from mlxnan.silent.inspection import Inspection


class _MustNotRun(Exception):
    """Ends an evaluation before it starts."""


class CallChecker:
    """Checks calls that are made but not evaluated. Each `check_*` gives what the call returns."""

    def __init__(self, compiled: CompiledFunction, policy: Policy) -> None:
        self._compiled, self.policy = compiled, policy
        self.history = CallHistory(note_a_blow_up_later)
        self._skipper = (
            CallSkipper(compiled, policy, self.history) if isinstance(policy, SkipPolicy) else None
        )
        self.indices = IndexArguments(compiled.shapeless)
        self.unchecked: UncheckedCalls | None = None  # since the last check
        self._writes: WeakKeys[Body, SliceWrites] = WeakKeys()
        self._overflow: Suspect | None = None  # of the last call's gradients
        self._has_warned = False

    def check(self, call: CheckedCall, result: Any, before: Snapshot, new: Call | None) -> Any:
        """Check a call whose inputs were kept, and the unchecked ones before it.

        `new` are its arguments, if they may hold indices that have not been seen to be in range.
        """
        if call.made_trace and self._skipper is not None:
            self._skipper.keep_form(before)
        if self.policy.strict:
            return self._check_strictly(call, result, before)
        has_bad_index = new is not None and self.check_indices(call, new, before)
        # Ranks vote once for each call, and the others may have had no index to check.
        votes = call.traced.exchanges.groups
        if has_bad_index and not votes and self._skips(before, has_run=False):
            return placeholder_for(result)
        unchecked = self.unchecked
        try:
            if call.traced.output_bytes >= LEAST_BYTES and not (unchecked or has_bad_index):
                changed = call.changed_in_place(self._slice_writes(call.traced.trace), before)
            else:
                changed = call.changed()
        except RuntimeError:  # as a factorisation raises for a NaN
            compat.finish_failed_evaluation()
            self.check_last_calls(undoes=True)
            self.inspect_by_replay(call, before)
            if self._skips(before, has_run=False):
                return placeholder_for(result)
            raise
        self.unchecked = None
        scanned = changed + unchecked.results.arrays() if unchecked else changed
        if any_nonfinite(scanned, are_evaluated=unchecked is None):
            if not has_bad_index:
                self._diagnose(call, before, unchecked)
        else:
            self._overflow = None
        if self._skipper is None or not self._skipper.skips(before, has_run=True):
            self.history.note(call.number, call.traced.trace, call.outputs, call.operands)
        return result

    def _slice_writes(self, trace: Trace) -> SliceWrites:
        if trace.body not in self._writes:
            self._writes[trace.body] = SliceWrites(trace)
        return self._writes[trace.body]

    def check_indices(self, call: CheckedCall, arguments: Call, before: Snapshot) -> bool:
        """Check the labels and ids of a call that has not run. Return whether one is bad."""
        evaluation, inspection = replace(call.evaluation(), values=[]), None
        with paused(), contained("checking indices"):
            inspection = self.indices.check(arguments, evaluation)
        if inspection is None:
            return False
        self.check_last_calls(undoes=True)
        with self._rollback_on_error(before.restore):
            self._sound_silent(call, evaluation, inspection)
        return True

    def check_last_calls(self, undoes: bool = False) -> None:
        """Check the calls since the last check, for no further one is to come."""
        unchecked, self.unchecked = self.unchecked, None
        if unchecked is not None:
            with self._rollback_on_error(unchecked.undo if undoes else lambda: False):
                for alarm in unchecked.alarms(None, self.history):
                    self._sound(alarm)

    def _sound(self, alarm: Alarm | None) -> bool:
        """Raise an alarm, unless it is for a value that only the program's next steps can judge."""
        if alarm is None:
            return False
        fault, overflow, self._overflow = alarm.fault, self._overflow, None
        if fault.suspicion is Suspicion.GRADIENT_OVERFLOW and alarm.evaluation is not None:
            self._overflow = Suspect.of(fault, alarm.evaluation, self._compiled.calls)
            self._overflow.let_go_if_large()
        if fault.suspicion in OF_AN_ORIGIN:
            return False
        if overflow is not None and fault.place is not None and fault.place.kind == "input":
            cause = overflow.as_a_fault(wording.used_later(fault.when))
            alarm = Alarm(cause, overflow.evaluation)
        self._has_warned = self.policy.reports_once and self._skipper is None
        return sound(alarm, [self.policy])

    def check_unrecorded(self, result: Any, before: Snapshot) -> Any:
        """Check a call with no trace. A NaN is sure to be a fault if the state had none."""
        compiled = self._compiled
        outputs = trees.arrays((result, compiled.outputs))
        devices.evaluate(outputs)
        with self._rollback_on_error(before.restore):
            if any_nonfinite(outputs) and not checks.any_nan(before.arrays):
                names = trees.names(result, "output") + trees.names(compiled.outputs, "state")
                when = when_of(compiled, compiled.calls)
                sound(alarm_for_nan(names, outputs, when, Unknown.NOT_RECORDED), [self.policy])
        self._skips(before)
        return result

    def _diagnose(
        self, call: CheckedCall, before: Snapshot, unchecked: UncheckedCalls | None
    ) -> bool:
        """Raise the alarms of a call and of the unchecked ones. Return whether this one had any."""
        with self._rollback_on_error(before.restore):
            if self._is_a_repeat(call):
                return True
        if unchecked is not None:
            with self._rollback_on_error(unchecked.undo):
                for alarm in unchecked.alarms(call, self.history):
                    self._sound(alarm)
        # The state from before this call may be what the lost calls have spoiled.
        lost = unchecked if unchecked is not None and unchecked.is_lost else None
        with self._rollback_on_error(before.restore if lost is None else lost.undo):
            is_undone = self.policy.on_nan == "raise" or self._skipper is not None
            found = call.detect(self.history, teller([self.policy]), is_undone)
            if found is not None and lost is not None:
                found = found.with_note(Unknown.CALLS_DIFFER.value)
            return self._sound(found)

    def _is_a_repeat(self, call: CheckedCall) -> bool:
        """Return whether a call's bad results can only be of a fault that has had its report."""
        if self._has_warned:
            return call.inherits_from_weights(self.policy.has_reported)
        return self._skipper is not None and self._skipper.is_a_repeat(call)

    def _check_strictly(self, call: CheckedCall, result: Any, before: Snapshot) -> Any:
        with self._rollback_on_error(before.restore):
            evaluation = call.evaluation()
            inspection = silent_faults.inspect(evaluation.graph, evaluation.wanted)
            if must_not_run := bool(inspection and not inspection.may_run()):
                self._sound_silent(call, replace(evaluation, values=[]), inspection)
        if self._skips(before, has_run=False):
            return placeholder_for(result)
        is_bad = any_nonfinite(call.changed())
        if not must_not_run and not (is_bad and self._diagnose(call, before, None)):
            with self._rollback_on_error(before.restore):
                self._sound_silent(call, evaluation, inspection)
        if not self._skips(before):
            self.history.note(call.number, call.traced.trace, call.outputs, call.operands)
        return result

    def inspect_by_replay(self, call: CheckedCall, before: Snapshot) -> None:
        """Make all strict checks, with no use of the call's own results."""
        with self._rollback_on_error(before.restore):
            evaluation = replace(call.evaluation(), values=[])
            inspection = silent_faults.inspect(evaluation.graph, evaluation.wanted)
            self._sound_silent(call, evaluation, inspection)

    def _sound_silent(
        self, call: CheckedCall, evaluation: Evaluation, inspection: Inspection | None
    ) -> None:
        if (fault := silent_faults.detect_silent(inspection, call.when, Use.RETURN)) is not None:
            self._sound(call.alarm(fault, evaluation, self.history))

    def check_watched(self, monitor: Monitor, result: Any, before: Snapshot) -> Any:
        """Check a call inside `watch` or `bisect`, whose recording reaches back before the call."""
        recorder, state = monitor.recorder, self._compiled.outputs
        outputs = trees.arrays((result, state))
        if self._skipper is not None:
            self._skipper.begin_watched(before)
        names = trees.names(result, "output") + trees.names(state, "state")

        def run() -> None:
            if monitor.is_strict and self._skips(before, has_run=False):
                raise _MustNotRun
            devices.evaluate(outputs)

        try:
            with self._rollback_on_error(before.restore), monitor.under(self.policy):
                evaluations.evaluate(recorder, outputs, run, Use.RETURN, names=names)
        except _MustNotRun:
            start_record(recorder, result := placeholder_for(result), "data")
            return result
        if self._skipper is not None and self._skipper.skips(before, has_run=True):
            self._skipper.tell_monitor(monitor, result)
        return result

    def _skips(self, before: Snapshot, has_run: bool = True) -> bool:
        return self._skipper is not None and self._skipper.skips(before, has_run)

    @contextmanager
    def _rollback_on_error(self, restore: Callable[[], bool]) -> Iterator[None]:
        try:
            with paused():  # another thread's `watch` may record this one
                yield
        except _MustNotRun:
            raise
        except BaseException:  # Ctrl-C during the diagnosis too
            self.policy.forget_call()
            if restore():
                self._compiled.forget_traces()
            raise
