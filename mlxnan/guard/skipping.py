"""`on_nan="skip"`: the call is undone, and the program goes on."""

from dataclasses import replace

import mlx.core as mx

from mlxnan.diagnose.births import Kind
from mlxnan.guard.policy import Folder, NonFiniteError, Policy
from mlxnan.record.recorder import Recorder
from mlxnan.report.data import Report

# A run that only skips has stopped training, and must not look as if it went on.
MOST_IN_A_ROW = 25

_SKIPPED = "The call was skipped: its state is put back. Later calls that fail here skip silently."
_NO_STATE = (
    "The function captures no state, so skipping puts nothing back. Its bad results are returned."
)
_TOO_MANY = (
    f"{MOST_IN_A_ROW} calls in a row have failed, so this one raises. Its state is put back."
)


class Skipping(Policy):
    """Only takes note while a call is checked. The guard then asks `must_skip`."""

    def __init__(self, capture: Folder, strict: bool, has_state: bool) -> None:
        super().__init__("warn", capture, strict)
        self._note = _SKIPPED if has_state else _NO_STATE
        self._in_a_row = 0
        self.start_call()

    def start_call(self) -> None:
        self._alarmed = False
        self._report: Report | None = None

    def is_new(self, report: Report) -> bool:
        """This is all that we hear of an origin that is known, whose diagnosis ends here."""
        self._alarmed = True
        return super().is_new(report) or self._in_a_row + 1 >= MOST_IN_A_ROW

    def act(self, report: Report) -> None:
        self._alarmed, self._report = True, self._report or report

    def must_skip(self) -> bool:
        """Warns of a new origin, and raises if too many calls have failed."""
        report, self._report = self._report, None
        self._in_a_row = self._in_a_row + 1 if self._alarmed else 0
        if report is not None and self._in_a_row >= MOST_IN_A_ROW:
            self._in_a_row = 0
            raise NonFiniteError(replace(report, notes=(*report.notes, _TOO_MANY)))
        if report is not None:
            super().act(replace(report, notes=(*report.notes, self._note)))
        return self._alarmed


def excuse(recorder: Recorder, returned: list[mx.array]) -> None:
    """What a skipped call returns counts as data: it may be read, but not computed with."""
    for slot in filter(None, map(recorder.registry.get, returned)):
        if (held := slot.input) is not None:
            held.marks = tuple(
                replace(mark, kind=Kind.DATA) if mark.kind is Kind.FAULT else mark
                for mark in held.marks
            )
