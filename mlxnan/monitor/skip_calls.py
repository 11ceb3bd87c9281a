"""`on_nan="skip"` for a guard: the call is undone, and the program goes on."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from mlxnan import checks, compat
from mlxnan.core import ranks
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.first_report import first_report
from mlxnan.diagnose.options import DEFAULT_OPTIONS
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import BirthKind
from mlxnan.history.divergence import Finding
from mlxnan.history.rerun import State
from mlxnan.history.sources import CallHistory
from mlxnan.history.training_steps import gradients_in_trace
from mlxnan.monitor import peers
from mlxnan.monitor.checked_call import CheckedCall, any_nonfinite
from mlxnan.monitor.last_calls import LastCalls
from mlxnan.monitor.monitor import Monitor
from mlxnan.monitor.policy import Folder, Policy
from mlxnan.monitor.skip_log import SkipLog
from mlxnan.record.state import paused
from mlxnan.record.state_snapshot import Snapshot
from mlxnan.record.traces import CompiledFunction
from mlxnan.report.report import Report
from mlxnan.report.sections.skips import Skip, Skips
from mlxnan.undo.climb import state_before
from mlxnan.undo.rollback import placeholder

_SKIPPED = "The call was skipped: its state is put back. Later calls that fail here skip silently."
_NO_STATE = (
    "The function captures no state, so skipping puts nothing back. Its bad results are returned."
)
_ELSEWHERE = Report(True, "a call failed on another rank, though not on this one")


class SkipPolicy(Policy):
    """Only notes a fault while a call is checked. Its `CallSkipper` then asks `must_skip`."""

    def __init__(self, capture: Folder, strict: bool, has_state: bool) -> None:
        super().__init__("warn", capture, strict)
        self._has_state, self.log = has_state, SkipLog("call")
        self._listing: LastCalls | None = None
        self.way_back: State | None = None  # for the call that must be skipped, after a climb
        self.forget_call()

    def forget_call(self) -> None:
        self._has_failed = False
        self._fault: Fault | None = None
        self._climb: Finding | None = None
        self._found: tuple[Report, Fault] | None = None

    def notice_fault(self, fault: Fault, climb: Callable[[], Finding | None]) -> None:
        self._has_failed, self._fault = True, self._fault or fault
        if self._has_state and ranks.own() is None:  # the others would not go back with it
            self._climb = self._climb or climb()

    @property
    def undoes_the_call(self) -> bool:
        return self._has_failed

    def notice_repeat(self) -> None:
        """Take note of a fault that needs no diagnosis."""
        self._has_failed = True

    def should_report(self, key: Hashable) -> bool:
        return super().should_report(key) or self.log.is_at_the_limit

    def has_reported(self, key: Hashable) -> bool:
        return False  # each call that fails must be noticed

    def act(self, report: Report, fault: Fault) -> None:
        self._found = self._found or (report, fault)

    def must_skip(self, number: int, groups: list[Any], has_run: bool) -> bool:
        """Return whether to undo the call. Warn of a new origin, and raise after too many skips.

        The ranks of the call's `groups` all skip if one must, or their weights would part.
        """
        failed_here, fault, climb, found = self._has_failed, self._fault, self._climb, self._found
        self.forget_call()
        self.log.total = number
        if not peers.any_of(groups, failed_here):
            self.log.in_a_row = 0 if has_run else self.log.in_a_row
            return False
        if not failed_here and self.should_report((elsewhere := Fault("")).key):
            found = _ELSEWHERE, elsewhere
        self.way_back = state_before(climb) if climb else None
        skip = Skip(number, back_to=_call_of(self.way_back) if self.way_back else None)
        if stop := self.log.add(skip, fault, climb):
            report = found[0] if found else first_report(fault) if fault else _ELSEWHERE
            self.raise_error(report.with_notes(stop))
        if self.log.skips[1:] and self._listing is None:
            self._listing = LastCalls(self.log.say)
        if found is not None and self.way_back is not None:
            super().act(found[0].with_section(Skips((skip,))), found[1])
        elif found is not None:
            super().act(found[0].with_notes(_SKIPPED if self._has_state else _NO_STATE), found[1])
        return True


def _call_of(state: State) -> int:
    """Return the guard's own number for a step, which a monitor counts from its own start."""
    return state.step.nodes[0].options.get("call") or state.number


class CallSkipper:
    """Undoes the calls of one guard that its `SkipPolicy` says to skip."""

    def __init__(
        self, compiled: CompiledFunction, policy: SkipPolicy, history: CallHistory
    ) -> None:
        self._compiled, self._policy, self._history = compiled, policy, history
        self._first: Snapshot | None = None  # the form of the state before the first call
        self._watched_calls = 0
        self._went_back: int | None = None  # to this step of the history, at the last skip

    def keep_form(self, before: Snapshot) -> None:
        """Remember the state's form before the first call, since an optimizer then adds to it."""
        self._first = self._first or before.form()

    def is_a_repeat(self, call: CheckedCall) -> bool:
        """Return whether a bad call fails at a known origin. If so, it will be skipped."""
        log, trace = self._policy.log, call.traced.trace
        if not log.may_repeat or call.traced.exchanges.listed:
            return False
        # An Inf may be a mask, unless it is the loss.
        gradients = gradients_in_trace(trace.body, trace.name)
        losses = [call.outputs[each.loss] for each in gradients if each.loss is not None]
        is_sure = any_nonfinite(losses) or checks.any_nan(call.changed())
        if not is_sure or (fault := log.repeated_in(call.evaluation().graph)) is None:
            return False
        may_be_ruined = log.suspects_the_weights(self._history.training.models.values())
        if may_be_ruined and call.alarm(fault, None, self._history).climb(DEFAULT_OPTIONS):
            return False
        self._policy.notice_repeat()
        return True

    def skips(self, before: Snapshot, has_run: bool) -> bool:
        """Undo the last call if it must be skipped, and return whether it was."""
        traced = self._compiled.last
        groups = traced.exchanges.groups if traced else []
        number = self._compiled.calls or self._watched_calls  # as when compiling is disabled
        try:
            if not self._policy.must_skip(number, groups, has_run):
                return False
        except BaseException:
            self._undo(before.restore)
            raise
        self._undo(before.restore_but_for_random_stream)
        return True

    def begin_watched(self, before: Snapshot) -> None:
        """Take note of a call inside `watch` or `bisect`."""
        self.keep_form(before)
        self._watched_calls += 1

    def tell_monitor(self, monitor: Monitor, result: Any) -> None:
        """Bring a monitor up to date with a skipped call. Its results may be read, but not used."""
        if self._went_back is not None:
            monitor.training.go_back(self._went_back)
        for live in filter(None, map(monitor.recorder.registry.get, trees.arrays(result))):
            if (given := live.input) is not None:
                given.provenance = tuple(
                    replace(part, kind=BirthKind.DATA) if part.kind is BirthKind.FAULT else part
                    for part in given.provenance
                )

    def _undo(self, restore: Callable[[], bool]) -> None:
        """Undo the call, and then the climb that it ended, if there was one."""
        has_shrunk = restore()
        state, self._policy.way_back = self._policy.way_back, None
        self._went_back = None if state is None else state.number
        if state is not None:
            with paused():
                has_shrunk |= self._go_back(state)
            self._history.training.go_back(_call_of(state))
        if has_shrunk:
            self._compiled.forget_traces()

    def _go_back(self, state: State) -> bool:
        """Put the state from before an earlier call back. Return whether that removed entries."""
        (node,), inputs = state.step.nodes, self._compiled.inputs
        assert node.trace is not None
        named = zip(node.trace.body.names.values(), node.inputs, strict=False)
        then = {name: state.step.inputs[v].array for name, v in named if name.startswith("state.")}
        key, has_shrunk = compat.random_key(), False
        if self._first is not None and len(then) < len(trees.arrays(inputs)):
            has_shrunk = self._first.restore()
        pairs = zip(trees.names(inputs, "state"), trees.arrays(inputs), strict=True)
        trees.assign(inputs, iter([then.get(name, now) for name, now in pairs]))
        compat.set_random_key(key)
        return has_shrunk


def placeholder_for(result: Any) -> Any:
    """Return the result of a call that must not run: NaN for its floats, and zero for the rest."""
    result = trees.map_arrays(placeholder, result)
    devices.evaluate(trees.arrays(result))
    return result
