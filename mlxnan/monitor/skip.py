"""`on_nan="skip"` for a guard: the call is undone, and the program goes on."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import ranks
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.first_report import first_report
from mlxnan.graph import trees
from mlxnan.graph.nodes import BirthKind
from mlxnan.history.divergence import Finding
from mlxnan.history.rerun import State
from mlxnan.monitor import peers
from mlxnan.monitor.last_calls import LastCalls
from mlxnan.monitor.policy import Folder, Policy
from mlxnan.monitor.skip_log import SkipLog
from mlxnan.record.recorder import Recorder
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
    """Only notes a fault while a call is checked. The guard then asks `must_skip`."""

    def __init__(self, capture: Folder, strict: bool, has_state: bool) -> None:
        super().__init__("warn", capture, strict)
        self._has_state, self.log = has_state, SkipLog("call")
        self._listing: LastCalls | None = None
        self.way_back: State | None = None  # for the call that must be skipped, after a climb
        self.start_call()

    def start_call(self) -> None:
        """Forget what was found in the last call."""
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
        self.start_call()
        self.log.total = number
        if not peers.any_of(groups, failed_here):
            self.log.in_a_row = 0 if has_run else self.log.in_a_row
            return False
        if not failed_here and self.should_report((elsewhere := Fault("")).key):
            found = _ELSEWHERE, elsewhere
        self.way_back = state_before(climb) if climb else None
        skip = Skip(number, back_to=self.way_back.number if self.way_back else None)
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


def go_back(compiled: CompiledFunction, state: State, first: Snapshot | None) -> bool:
    """Put the state from before an earlier call back. True if that removed entries.

    `first` has the form of the state before the first call, which an optimizer has filled since.
    """
    (node,) = state.step.nodes
    assert node.trace is not None
    named = zip(node.trace.body.names.values(), node.inputs, strict=False)
    then = {name: state.step.inputs[var].array for name, var in named if name.startswith("state.")}
    key, shrank = compat.random_key(), False
    if first is not None and len(then) < len(trees.arrays(compiled.inputs)):
        shrank = first.restore()
    pairs = zip(trees.names(compiled.inputs, "state"), trees.arrays(compiled.inputs), strict=True)
    trees.assign(compiled.inputs, iter([then.get(name, now) for name, now in pairs]))
    compat.set_random_key(key)
    return shrank


def mark_as_data(recorder: Recorder, returned: list[mx.array]) -> None:
    """Make what a skipped call returns count as data: it may be read, but not computed with."""
    for live in filter(None, map(recorder.registry.get, returned)):
        if (given := live.input) is not None:
            given.provenance = tuple(
                replace(part, kind=BirthKind.DATA) if part.kind is BirthKind.FAULT else part
                for part in given.provenance
            )


def placeholder_for(result: Any) -> Any:
    """Return the result of a call that must not run: NaN for its floats, and zero for the rest."""
    result = trees.map_arrays(placeholder, result)
    mx.eval(trees.arrays(result))
    return result
