"""Checks each call of a guarded function, and does what `on_nan` asks: raise, undo or go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlxnan import checks
from mlxnan.containment import contained
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose import silent_faults
from mlxnan.diagnose.fault import Suspicion
from mlxnan.diagnose.options import DEFAULT_OPTIONS
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Body, Call, Evaluation, Trace, Use
from mlxnan.history.sources import CallHistory
from mlxnan.history.training_steps import gradients_in_trace
from mlxnan.monitor.alarm import Alarm, sound, teller
from mlxnan.monitor.checked_call import CheckedCall, alarm_for_nan, any_nonfinite, when_of
from mlxnan.monitor.every_n import UncheckedCalls
from mlxnan.monitor.index_arguments import IndexArguments
from mlxnan.monitor.last_calls import note_a_blow_up_later
from mlxnan.monitor.monitor import Monitor
from mlxnan.monitor.policy import Policy
from mlxnan.monitor.skip import SkipPolicy, go_back, mark_as_data, placeholder_for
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
        self.skipping = policy if isinstance(policy, SkipPolicy) else None
        self.history = CallHistory(note_a_blow_up_later)
        self.indices = IndexArguments(compiled.shapeless)
        self.unchecked: UncheckedCalls | None = None  # since the last check
        self._writes: WeakKeys[Body, SliceWrites] = WeakKeys()
        self._overflow: Suspect | None = None  # of the last call's gradients
        self._first: Snapshot | None = None  # the form of the state before the first call
        self._has_warned, self._watched_calls = False, 0

    def check(self, call: CheckedCall, result: Any, before: Snapshot, new: Call | None) -> Any:
        """Check a call whose inputs were kept, and the unchecked ones before it.

        `new` are its arguments, if they may hold indices that have not been seen to be in range.
        """
        if call.made_trace:
            self._keep_form(before)
        if self.policy.strict:
            return self._check_strictly(call, result, before)
        has_bad_index = new is not None and self.check_indices(call, new, before)
        # Ranks vote once for each call, and the others may have had no index to check.
        votes = call.traced.exchanges.groups
        if has_bad_index and not votes and self._skips(before, has_run=False):
            return placeholder_for(result)
        unchecked, self.unchecked = self.unchecked, None
        try:
            if call.traced.output_bytes >= LEAST_BYTES and not (unchecked or has_bad_index):
                changed = call.changed_in_place(self._slice_writes(call.traced.trace), before)
            else:
                changed = call.changed()
        except RuntimeError:  # as a factorisation raises for a NaN
            self.inspect_by_replay(call, before)
            if self._skips(before, has_run=False):
                return placeholder_for(result)
            raise
        scanned = changed + unchecked.results.arrays() if unchecked else changed
        if any_nonfinite(scanned, are_evaluated=unchecked is None):
            if not has_bad_index:
                self._diagnose(call, before, unchecked)
        else:
            self._overflow = None
        if self.skipping is None or not self._skips(before):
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
        self._has_warned = self.policy.reports_once and self.skipping is None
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
            is_undone = self.policy.on_nan == "raise" or self.skipping is not None
            found = call.detect(self.history, teller([self.policy]), is_undone)
            if found is not None and lost is not None:
                found = found.with_note(Unknown.CALLS_DIFFER.value)
            return self._sound(found)

    def _is_a_repeat(self, call: CheckedCall) -> bool:
        """Return whether a call's bad results can only be of a fault that has had its report."""
        if self._has_warned:
            return call.inherits_from_weights(self.policy.has_reported)
        skipping = self.skipping
        if skipping is None or not skipping.log.may_repeat or call.traced.exchanges.listed:
            return False
        # An Inf may be a mask, unless it is the loss.
        gradients = gradients_in_trace(call.traced.trace.body, call.traced.trace.name)
        losses = [call.outputs[each.loss] for each in gradients if each.loss is not None]
        is_sure = any_nonfinite(losses) or checks.any_nan(call.changed())
        if not is_sure or (fault := skipping.log.repeated_in(call.evaluation().graph)) is None:
            return False
        may_be_ruined = skipping.log.suspects_the_weights(self.history.training.models.values())
        if may_be_ruined and call.alarm(fault, None, self.history).climb(DEFAULT_OPTIONS):
            return False
        skipping.notice_repeat()
        return True

    def _keep_form(self, before: Snapshot) -> None:
        if self.skipping is not None and self._first is None:
            self._first = before.form()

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
        self._keep_form(before)
        self._watched_calls += 1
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
        if self._skips(before):
            assert self.skipping is not None
            if (number := self.skipping.log.skips[-1].back_to) is not None:
                monitor.training.go_back(number)
            mark_as_data(recorder, trees.arrays(result))
        return result

    def _skips(self, before: Snapshot, has_run: bool = True) -> bool:
        """Undo the call if `on_nan="skip"` must, and return whether it did."""
        if self.skipping is None:
            return False
        traced = self._compiled.last
        groups = traced.exchanges.groups if traced else []
        number = self._compiled.calls or self._watched_calls  # as when compiling is disabled
        try:
            if not self.skipping.must_skip(number, groups, has_run):
                return False
        except BaseException:
            self._undo(before.restore)
            self._go_back()
            raise
        self._undo(before.restore_but_for_random_stream)
        self._go_back()
        return True

    def _go_back(self) -> None:
        """Go on to the state from before a climb, if the call that was undone ended one."""
        assert self.skipping is not None
        state, self.skipping.way_back = self.skipping.way_back, None
        if state is not None:
            with paused():
                self._undo(lambda: go_back(self._compiled, state, self._first))
            self.history.training.go_back(state.number)

    @contextmanager
    def _rollback_on_error(self, restore: Callable[[], bool]) -> Iterator[None]:
        try:
            with paused():  # another thread's `watch` may record this one
                yield
        except _MustNotRun:
            raise
        except BaseException:  # Ctrl-C during the diagnosis too
            self._undo(restore)
            raise

    def _undo(self, restore: Callable[[], bool]) -> None:
        if self.skipping is not None:
            self.skipping.start_call()
        if restore():
            self._compiled.forget_traces()
