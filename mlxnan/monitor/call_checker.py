"""Checks each call of a guarded function, and does what `on_nan` asks: raise, undo or go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlxnan.checks import masks
from mlxnan.diagnose import saved_capture, silent_faults
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Evaluation
from mlxnan.history.sources import CallHistory
from mlxnan.monitor.checked_call import CheckedCall, any_nonfinite, nan_report, when_of
from mlxnan.monitor.every_n import UncheckedCalls
from mlxnan.monitor.monitor import Monitor
from mlxnan.monitor.policy import Policy
from mlxnan.monitor.skip import SkipPolicy, excuse, voided
from mlxnan.record import evaluations
from mlxnan.record.calls import start_record
from mlxnan.record.state_snapshot import Snapshot
from mlxnan.record.traces import CompiledFunction
from mlxnan.report import wording
from mlxnan.report.report import noted
from mlxnan.silent.inspection import Inspection


class _MustNotRun(Exception):
    """Ends an evaluation before it starts."""


class CallChecker:
    """Its methods get a call that is made but not evaluated, and give what that is to return."""

    def __init__(self, compilation: CompiledFunction, policy: Policy) -> None:
        self._compilation, self.policy = compilation, policy
        self.skipping = policy if isinstance(policy, SkipPolicy) else None
        self.history = CallHistory()

    def held(
        self, call: CheckedCall, result: Any, before: Snapshot, unchecked: UncheckedCalls | None
    ) -> Any:
        """No recorder is active here, so nothing needs to be paused."""
        if self.policy.strict:
            return self._strictly(call, result, before)
        if any_nonfinite(call.changed() + (unchecked.results if unchecked else [])):
            self._look_closer(call, before, unchecked)
        if self.skipping is None or not self._skips(before):
            self.history.note(call.number, call.traced.trace, call.outputs)
        return result

    def unrecorded(self, result: Any, before: Snapshot) -> Any:
        """With no trace, only a NaN is sure to be a fault, and only if the state had none."""
        compilation = self._compilation
        outputs = trees.arrays((result, compilation.outputs))
        devices.evaluate(outputs)
        with self._or_else(before.restore):
            if any_nonfinite(outputs) and not any(masks.nan(x).any() for x in before.arrays):
                names = trees.names(result, "output") + trees.names(compilation.outputs, "state")
                report = nan_report(names, outputs, when_of(compilation, compilation.calls))
                if report is not None and self.policy.is_new(report):
                    self.policy.act(report)
        self._skips(before)
        return result

    def _look_closer(
        self, call: CheckedCall, before: Snapshot, unchecked: UncheckedCalls | None
    ) -> bool:
        """True if it gave a report of this call."""
        if unchecked is not None:
            with self._or_else(unchecked.undo):
                for report in unchecked.alarms(call, self.policy, self.history):
                    self.policy.act(report)
        # The state from before this call may be what the lost calls have spoiled.
        lost = unchecked if unchecked is not None and unchecked.is_lost else None
        with self._or_else(before.restore if lost is None else lost.undo):
            if (found := call.examine(self.policy, self.history)) is not None:
                self.policy.act(found if lost is None else noted(found, wording.STRETCH_LOST))
        return found is not None

    def _strictly(self, call: CheckedCall, result: Any, before: Snapshot) -> Any:
        with self._or_else(before.restore):
            evaluation = call.evaluation()
            inspection = silent_faults.inspect(evaluation.graph, evaluation.wanted)
            if has_bad_index := bool(inspection and inspection.bad_index):
                self._report_silent(call, evaluation, inspection)
        if self._skips(before, has_run=False):
            return voided(result)
        is_bad = any_nonfinite(call.changed())
        if not has_bad_index and not (is_bad and self._look_closer(call, before, None)):
            with self._or_else(before.restore):
                self._report_silent(call, evaluation, inspection)
        if not self._skips(before):
            self.history.note(call.number, call.traced.trace, call.outputs)
        return result

    def by_replay(self, call: CheckedCall, before: Snapshot) -> None:
        """All strict checks, ahead of a call whose inputs will not be kept while it runs."""
        with self._or_else(before.restore):
            evaluation = replace(call.evaluation(), values=[])
            self._report_silent(
                call, evaluation, silent_faults.inspect(evaluation.graph, evaluation.wanted)
            )

    def _report_silent(
        self, call: CheckedCall, evaluation: Evaluation, found: Inspection | None
    ) -> None:
        effort = DiagnosisOptions(on_origin=self.policy.announce)
        if (
            report := silent_faults.report_silent_fault(
                found, call.when, self.policy.is_new, effort
            )
        ) is not None:
            report = self.history.add_to(report, call.number, call.traced.trace, call.operands)
            evaluation = replace(evaluation, values=[]) if found and found.bad_index else evaluation
            self.policy.act(
                saved_capture.save_capture(report, evaluation, self.policy.capture, effort.budget)
            )

    def watched(self, monitor: Monitor, result: Any, before: Snapshot) -> Any:
        """Inside `watch` or `bisect`, whose recording reaches back before the call."""
        recorder, state = monitor.recorder, self._compilation.outputs
        outputs = trees.arrays((result, state))
        names = trees.names(result, "output") + trees.names(state, "state")

        def run() -> None:
            is_strict = self.policy.strict or monitor.policy.strict
            if is_strict and self._skips(before, has_run=False):
                raise _MustNotRun
            devices.evaluate(outputs)

        try:
            with self._or_else(before.restore), monitor.under(self.policy):
                evaluations.evaluate(recorder, outputs, run, names=names)
        except _MustNotRun:
            start_record(recorder, result := voided(result), "data")
            return result
        if self._skips(before):
            excuse(recorder, trees.arrays(result))
        return result

    def _skips(self, before: Snapshot, has_run: bool = True) -> bool:
        if self.skipping is None:
            return False
        traced = self._compilation.last
        try:
            if not self.skipping.must_skip(traced.exchanges.groups if traced else [], has_run):
                return False
        except BaseException:
            self._undo(before.restore)
            raise
        self._undo(before.restore_but_for_random_stream)
        return True

    @contextmanager
    def _or_else(self, restore: Callable[[], bool]) -> Iterator[None]:
        try:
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
            self._compilation.forget_traces()
