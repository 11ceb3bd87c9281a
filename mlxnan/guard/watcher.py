"""A recording whose evaluations are checked: what `watch`, `explain` and `bisect` share."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mlxnan.graph.nodes import Window
from mlxnan.guard import inquiry, keeping
from mlxnan.guard.effort import USUAL_EFFORT, Effort
from mlxnan.guard.policy import Folder, OnNan, Policy
from mlxnan.record import windows
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused, setting, thread
from mlxnan.report.data import Report
from mlxnan.report.words import counted


class Watcher:
    """Gets each window from its recorder. Inner blocks may take over its policy for a while.

    With `sees_all`, its own policy hears of every alarm first, whatever inner blocks do with it.
    """

    def __init__(
        self,
        policy: Policy,
        from_start: bool = False,
        sees_all: bool = False,
        effort: Effort = USUAL_EFFORT,
    ) -> None:
        self.effort = effort
        self.recorder = Recorder(self, from_start)
        self.policy, self._sees_all = policy, sees_all
        self.evaluations = self.arrays = 0
        self._inner = threading.local()

    def __call__(self, window: Window) -> None:
        self.evaluations += 1
        self.arrays += len(window.values)
        when = f"evaluation {self.evaluations:,}"
        if (report := inquiry.examine(window, when, self.is_new, self.effort)) is not None:
            self.alarm(report, window)

    def policies(self) -> list[Policy]:
        inner: Policy | None = getattr(self._inner, "policy", None)
        return [self.policy] * (inner is None or self._sees_all) + ([inner] if inner else [])

    def is_new(self, report: Report) -> bool:
        return any(policy.is_new(report) for policy in self.policies())

    def alarm(self, report: Report, window: Window) -> None:
        policies = [policy for policy in self.policies() if policy.is_new(report)]
        for folder in dict.fromkeys(policy.capture for policy in policies):
            report = keeping.keep(report, window, folder)
        for policy in policies:
            policy.act(report)

    @contextmanager
    def under(self, policy: Policy) -> Iterator[None]:
        """Alarms in this block, on this thread, go to `policy`."""
        self.catch_up()
        earlier = getattr(self._inner, "policy", None)
        self._inner.policy = policy
        try:
            yield
            self.catch_up()
        finally:
            self._inner.policy = earlier

    def summary(self) -> str:
        """What was checked, for when nothing was found."""
        checked = f"{counted(self.arrays, 'array')} from {counted(self.recorder.ops, 'op')}"
        text = f"nothing found in {checked}"
        if self.recorder.unseen:
            text += f", but could not see into {counted(len(self.recorder.unseen), 'call')}"
        return text + (", but part of the recording failed" if self.recorder.failed else "")

    def catch_up(self) -> None:
        """Check what `async_eval` has started."""
        windows.raise_undelivered()
        with paused():
            windows.flush(self.recorder)


def current() -> Watcher | None:
    """The watcher that checks this thread's evaluations."""
    listener = thread.recorder.listener if thread.recorder else None
    return listener if isinstance(listener, Watcher) else None


@contextmanager
def running(watcher: Watcher) -> Iterator[None]:
    """Check this thread's evaluations for a block."""
    with recording(watcher.recorder):
        try:
            yield
        except Exception:
            windows.raise_undelivered()  # the better account of a failed `memoryview`
            raise
        watcher.catch_up()


@contextmanager
def _watching(policy: Policy) -> Iterator[None]:
    watcher = current()
    if watcher is None and thread.recorder is not None:
        yield  # inside a trace of `mlxnan.compile`, which checks the results itself
        return
    with running(Watcher(policy)) if watcher is None else watcher.under(policy):
        yield


def watch(
    on_nan: OnNan = "raise", strict: bool = False, capture: Folder = None
) -> AbstractContextManager[None]:
    """Check every result that this thread evaluates in a `with` block, eager or compiled.

    `on_nan` is "raise", "warn" (once per origin), or a function that takes the report.
    """
    return _watching(Policy(on_nan, capture, strict))


def allow() -> AbstractContextManager[None]:
    """Declare that non-finite values made in a `with` block are meant, and raise no alarm."""
    return setting(allowed=True)
