"""Checks each call of a guarded function, and does what `on_nan` asks: raise, undo or go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlxnan.diagnose import masks
from mlxnan.diagnose.silent.inspection import Inspection
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Window
from mlxnan.guard.held import HeldCall, any_nonfinite, nan_report, when_of
from mlxnan.guard.histories import CallHistory
from mlxnan.guard.policy import Policy
from mlxnan.guard.skipping import Skipping, excuse, voided
from mlxnan.guard.stretch import Stretch
from mlxnan.guard.watcher import Watcher
from mlxnan.inquiry import headlines, keeping, silent
from mlxnan.inquiry.effort import Effort
from mlxnan.record import windows
from mlxnan.record.calls import start_record
from mlxnan.record.snapshot import Snapshot
from mlxnan.record.traces import Compilation
from mlxnan.report.whole import noted


class _MustNotRun(Exception):
    """Ends an evaluation before it starts."""


class Judge:
    """Its methods get a call that is made but not evaluated, and give what that is to return."""

    def __init__(self, compilation: Compilation, policy: Policy) -> None:
        self._compilation, self.policy = compilation, policy
        self.skipping = policy if isinstance(policy, Skipping) else None
        self.history = CallHistory()

    def held(self, call: HeldCall, result: Any, before: Snapshot, stretch: Stretch | None) -> Any:
        """No recorder is active here, so nothing needs to be paused."""
        if self.policy.strict:
            return self._strictly(call, result, before)
        if any_nonfinite(call.changed() + (stretch.results if stretch else [])):
            self._look_closer(call, before, stretch)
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

    def _look_closer(self, call: HeldCall, before: Snapshot, stretch: Stretch | None) -> bool:
        """True if it gave a report of this call."""
        if stretch is not None:
            with self._or_else(stretch.undo):
                for report in stretch.alarms(call, self.policy, self.history):
                    self.policy.act(report)
        # The state from before this call may be what the lost calls have spoiled.
        lost = stretch if stretch is not None and stretch.is_lost else None
        with self._or_else(before.restore if lost is None else lost.undo):
            if (found := call.examine(self.policy, self.history)) is not None:
                self.policy.act(found if lost is None else noted(found, headlines.STRETCH_LOST))
        return found is not None

    def _strictly(self, call: HeldCall, result: Any, before: Snapshot) -> Any:
        with self._or_else(before.restore):
            window = call.window()
            inspection = silent.inspect(window.graph, window.wanted)
            if is_stray := bool(inspection and inspection.stray):
                self._report_silent(call, window, inspection)
        if self._skips(before, has_run=False):
            return voided(result)
        is_bad = any_nonfinite(call.changed())
        if not is_stray and not (is_bad and self._look_closer(call, before, None)):
            with self._or_else(before.restore):
                self._report_silent(call, window, inspection)
        if not self._skips(before):
            self.history.note(call.number, call.traced.trace, call.outputs)
        return result

    def by_replay(self, call: HeldCall, before: Snapshot) -> None:
        """All strict checks, ahead of a call whose inputs will not be kept while it runs."""
        with self._or_else(before.restore):
            window = replace(call.window(), values=[])
            self._report_silent(call, window, silent.inspect(window.graph, window.wanted))

    def _report_silent(self, call: HeldCall, window: Window, found: Inspection | None) -> None:
        effort = Effort(on_origin=self.policy.announce)
        if (report := silent.report(found, call.when, self.policy.is_new, effort)) is not None:
            report = self.history.add_to(report, call.number, call.traced.trace, call.operands)
            window = replace(window, values=[]) if found and found.stray else window
            self.policy.act(keeping.keep(report, window, self.policy.capture, effort.budget))

    def watched(self, watcher: Watcher, result: Any, before: Snapshot) -> Any:
        """Inside `watch` or `bisect`, whose recording reaches back before the call."""
        recorder, state = watcher.recorder, self._compilation.outputs
        outputs = trees.arrays((result, state))
        names = trees.names(result, "output") + trees.names(state, "state")

        def run() -> None:
            is_strict = self.policy.strict or watcher.policy.strict
            if is_strict and self._skips(before, has_run=False):
                raise _MustNotRun
            devices.evaluate(outputs)

        try:
            with self._or_else(before.restore), watcher.under(self.policy):
                windows.evaluate(recorder, outputs, run, names=names)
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
