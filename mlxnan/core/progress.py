"""Tells a waiting user that a long diagnosis is still at work."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mlxnan.core import budget, interrupts
from mlxnan.core.console import stderr_console

QUIET_SECONDS = 3.0
_now = threading.local()


class _Progress:
    def __init__(self) -> None:
        self.started = self.last_line = time.monotonic()
        self.stage: str | None = None
        self.replays = 0


@contextmanager
def tracking() -> Iterator[None]:
    """Track one diagnosis. Nothing shows before the first `stage`, so healthy runs stay silent."""
    earlier, _now.progress = getattr(_now, "progress", None), _Progress()
    try:
        yield
    finally:
        _now.progress = earlier


def stage(doing: str) -> None:
    """Set the words that the next progress lines show."""
    if progress := getattr(_now, "progress", None):
        progress.stage = doing
        waiting()


def replaying() -> None:
    """Count a replay that is about to run. Raises `OutOfTime` if the budget is spent."""
    budget.check()
    if progress := getattr(_now, "progress", None):
        progress.replays += 1
        waiting()


def waiting() -> None:
    """Print a progress line if one is due. Call it often while something else does the work."""
    progress: _Progress | None = getattr(_now, "progress", None)
    now = time.monotonic()
    if progress and progress.stage and now - progress.last_line >= QUIET_SECONDS:
        progress.last_line = now
        spent = f"{now - progress.started:.0f} s, at replay {progress.replays:,}"
        try:
            stderr_console().print(f"mlxnan: {progress.stage} ({spent})", style="dim")
        except (OSError, ValueError) as error:  # the program may have closed stderr
            interrupts.pass_on(error)
