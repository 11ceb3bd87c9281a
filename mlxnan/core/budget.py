"""The time that one diagnosis may take."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

DEFAULT_SECONDS = 90.0


class OutOfTime(Exception):
    """The budget is spent."""

    def __str__(self) -> str:
        return "the budget ended"


class Budget:
    """A number of seconds, counted from `started` on `time.monotonic`, or else from now."""

    def __init__(self, seconds: float = DEFAULT_SECONDS, started: float | None = None) -> None:
        self.seconds = seconds
        self.deadline = seconds + (time.monotonic() if started is None else started)

    @property
    def left(self) -> float:
        """The seconds until the deadline, or 0."""
        return max(self.deadline - time.monotonic(), 0)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Make `check` raise in a block, once the deadline has passed."""
        token = _enforced.set(self)
        try:
            yield
        finally:
            _enforced.reset(token)


_UNLIMITED = Budget(math.inf)
_enforced: ContextVar[Budget] = ContextVar("budget", default=_UNLIMITED)


def current() -> Budget:
    """Return the budget that is being enforced."""
    return _enforced.get()


def suspended() -> AbstractContextManager[None]:
    """Let a block run to its end, whatever budget is being enforced."""
    return _UNLIMITED.enforced()


def check() -> None:
    """Raise `OutOfTime` if the current budget is spent. Every replay calls this."""
    if not current().left:
        raise OutOfTime
