"""The time that one diagnosis may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mlxnan.core import ranks

DEFAULT_SECONDS = 90.0


class OutOfTime(Exception):
    """The budget is spent."""

    def __str__(self) -> str:
        return "the budget ended"


class Budget:
    """Seconds, counted from when it is made. On Metal it ends before other ranks time out."""

    def __init__(self, seconds: float = DEFAULT_SECONDS) -> None:
        seconds = min(seconds, ranks.longest_pause())
        self.seconds, self.deadline = seconds, time.monotonic() + seconds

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


_enforced: ContextVar[Budget | None] = ContextVar("budget", default=None)


def check() -> None:
    """Raise `OutOfTime` if a budget is being enforced and is spent. Every replay calls this."""
    if (budget := _enforced.get()) is not None and not budget.left:
        raise OutOfTime
