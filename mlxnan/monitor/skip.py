"""`on_nan="skip"`: the call is undone, and the program goes on."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan.diagnose.fault import Fault
from mlxnan.graph import trees
from mlxnan.graph.nodes import BirthKind
from mlxnan.monitor import peers
from mlxnan.monitor.policy import Folder, Policy
from mlxnan.record.recorder import Recorder
from mlxnan.report.report import Report

# A run that only skips has stopped training, and must not look as if it went on.
MOST_IN_A_ROW = 25

_SKIPPED = "The call was skipped: its state is put back. Later calls that fail here skip silently."
_NO_STATE = (
    "The function captures no state, so skipping puts nothing back. Its bad results are returned."
)
_TOO_MANY = (
    f"{MOST_IN_A_ROW} calls in a row have failed, so this one raises. Its state is put back."
)
_ELSEWHERE = Report(True, "a call failed on another rank, though not on this one")


class SkipPolicy(Policy):
    """Only notes a fault while a call is checked. The guard then asks `must_skip`."""

    def __init__(self, capture: Folder, strict: bool, has_state: bool) -> None:
        super().__init__("warn", capture, strict)
        self._note = _SKIPPED if has_state else _NO_STATE
        self._in_a_row = 0
        self.start_call()

    def start_call(self) -> None:
        """Forget what was found in the last call."""
        self._has_failed = False
        self._found: tuple[Report, Fault] | None = None

    def notice_fault(self) -> None:
        self._has_failed = True

    def should_report(self, key: Hashable) -> bool:
        return super().should_report(key) or self._in_a_row + 1 >= MOST_IN_A_ROW

    def act(self, report: Report, fault: Fault) -> None:
        self._found = self._found or (report, fault)

    def must_skip(self, groups: list[Any], has_run: bool) -> bool:
        """Return whether to undo the call. Warn of a new origin, and raise after too many skips.

        The ranks of the call's `groups` all skip if one must, or their weights would part.
        """
        failed_here, found = self._has_failed, self._found
        self.start_call()
        failed = peers.any_of(groups, failed_here)
        if not failed and not has_run:
            return False
        if failed and not failed_here and self.should_report((elsewhere := Fault("")).key):
            found = _ELSEWHERE, elsewhere
        self._in_a_row = self._in_a_row + 1 if failed else 0
        if found is not None and self._in_a_row >= MOST_IN_A_ROW:
            self._in_a_row = 0
            self.raise_error(found[0].with_notes(_TOO_MANY))
        if found is not None:
            super().act(found[0].with_notes(self._note), found[1])
        return failed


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

    def placeholder(array: mx.array) -> mx.array:
        is_float = mx.issubdtype(array.dtype, mx.inexact)
        return mx.full(array.shape, mx.nan if is_float else 0, array.dtype)

    result = trees.map_arrays(placeholder, result)
    mx.eval(trees.arrays(result))
    return result
