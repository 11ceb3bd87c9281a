"""Checks the calls after the last check of `every=N`, as the guard is freed or the program ends."""

import atexit
from collections.abc import Callable

from mlxnan.core.exit_status import set_status
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose import divergence
from mlxnan.history.call_training import CallTraining
from mlxnan.monitor.output import say, show
from mlxnan.monitor.policy import NonFiniteError
from mlxnan.record.state import paused


class LastCalls:
    """Runs a check once, when its owner lets go of it or at exit."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check: Callable[[], None] | None = check
        _waiting[self] = None

    def finish(self) -> None:
        """Run the check. An error has no caller to go to, so it is shown and sets the status."""
        check, self._check = self._check, None
        try:
            with paused():
                if check is not None:
                    check()
        except NonFiniteError as error:
            show(error.report, "\n")
            set_status(1)

    __del__ = finish


def note_a_blow_up_later(training: CallTraining) -> LastCalls:
    """Return what says at the end whether a guard's run diverged and stayed finite."""

    def note() -> None:
        if text := divergence.note_without_replay(training):
            say(text)

    return LastCalls(note)


_waiting: WeakKeys[LastCalls, None] = WeakKeys()


@atexit.register
def _finish_all() -> None:
    for calls in _waiting.keys():  # noqa: SIM118
        calls.finish()
