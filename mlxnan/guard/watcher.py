"""A recording whose evaluations are checked: what `watch`, `explain` and `bisect` share."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import mlx.core as mx

from mlxnan import interrupts
from mlxnan.containment import contained
from mlxnan.failures import tell, warn_once
from mlxnan.graph.nodes import Graph, Var, Window, walk
from mlxnan.guard.histories import WindowHistory
from mlxnan.guard.policy import Folder, OnNan, Policy
from mlxnan.guard.shortcut import Shortcut
from mlxnan.inquiry import examining, keeping, readying, silent
from mlxnan.inquiry.effort import Effort
from mlxnan.record import windows
from mlxnan.record.lazy import Slot
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused, setting, thread
from mlxnan.report.whole import Report
from mlxnan.report.words import counted
from mlxnan.sampling import earlier

_UNCHECKED = (
    "{}() was compiled before the watch began, so it is not checked for silent faults. "
    "Compile it inside the block, or with mlxnan.compile."
)


class Watcher:
    """Gets each window from its recorder. Inner blocks may take over its policy for a while.

    With `sees_all`, its own policy hears of every alarm first, whatever inner blocks do with it.
    """

    # May it run the Python of a function that was compiled before the recording, with no alarm?
    traces_again = False

    def __init__(
        self,
        policy: Policy,
        from_start: bool = False,
        sees_all: bool = False,
        effort: Effort | None = None,
    ) -> None:
        self._effort = replace(effort or Effort(), on_origin=self.announce)
        self.recorder = Recorder(self, from_start)
        self.policy, self._sees_all = policy, sees_all
        self.evaluations = self.arrays = 0
        self._inner = threading.local()
        self._history = WindowHistory()
        self._shortcut = Shortcut()
        self._unchecked: set[str] = set()
        self.recorder.preview = self._preview

    def __call__(self, window: Window) -> None:
        """A window without values has not run, and has an index out of range."""
        number = self.evaluations + 1
        when, report = f"evaluation {number:,}", None
        effort = self._inner.effort = self._effort.restarted()
        if window.values:
            self.evaluations, self.arrays = number, self.arrays + len(window.values)
            _remember_draws(window)
            if not self._shortcut.excuse(window):
                report = examining.examine(window, when, self.is_new, effort)
            self._shortcut.note(window)
        if window.inspection is not None and window.inspection.stray and window.values:
            report = None  # it has had its alarm, and the program chose to go on
        elif report is None:
            report = silent.report(window.inspection, when, self.is_new, effort)
        window.inspection = None
        if report is not None:
            self.alarm(self._history.add_to(report, window, number), window)
        if window.values:
            self._history.note(window, number)

    def _preview(self, window: Window, slots: list[Slot]) -> None:
        """Strictness is never given up to an inner block."""
        inner: Policy | None = getattr(self._inner, "policy", None)
        strict = self.policy.strict or (inner is not None and inner.strict)
        if not strict and not self._shortcut.is_wanted:
            return
        known = {slot.var: slot.array for slot in slots if slot.array is not None}
        window.ending = self._shortcut.cut(window.graph, known)
        if strict:
            self._check_indices(window, known | self._trace_late(window.graph))

    def _check_indices(self, window: Window, known: dict[Var, mx.array]) -> None:
        inspection = window.inspection = silent.inspect(window.graph, window.wanted, known)
        if inspection is not None and inspection.stray:
            windows.flush(self.recorder)  # an earlier fault comes first
            self(replace(window, ending=None))

    def _trace_late(self, graph: Graph) -> dict[Var, mx.array]:
        """Looks into calls that were compiled before the recording. Gives what they had frozen."""
        late = [node for node in walk(graph.nodes) if node.late_trace is not None]
        allowed = [node for node in late if node.options["is_pure"] or self.traces_again]
        for name in {node.options["name"] for node in set(late) - set(allowed)} - self._unchecked:
            self._unchecked.add(name)
            tell(_UNCHECKED.format(name))
        part = Graph({}, allowed)
        with contained("tracing again"):
            readying.complete(part)
        graph.inputs.update(part.inputs)
        return {var: held.array for var, held in part.inputs.items()}

    def policies(self) -> list[Policy]:
        inner: Policy | None = getattr(self._inner, "policy", None)
        return [self.policy] * (inner is None or self._sees_all) + ([inner] if inner else [])

    def is_new(self, report: Report) -> bool:
        return any(policy.is_new(report) for policy in self.policies())

    def announce(self, report: Report) -> None:
        """Write the finding out, before the optional experiments start."""
        max(self.policies(), key=lambda policy: not callable(policy.on_nan)).announce(report)

    def alarm(self, report: Report, window: Window) -> None:
        policies = [policy for policy in self.policies() if policy.is_new(report)]
        for folder in dict.fromkeys(policy.capture for policy in policies):
            report = keeping.keep(report, window, folder, self._inner.effort.budget)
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
        interrupts.raise_undelivered()
        with paused():
            windows.flush(self.recorder)


def _remember_draws(window: Window) -> None:
    try:
        earlier.remember(window)
    except Exception as error:
        warn_once("remembering random draws", error)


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
            interrupts.raise_undelivered()  # the better account of a failed `memoryview`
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

    `on_nan` is "raise", "warn" (once per origin), or a function that takes the report. With
    `strict`, an index out of range and a NaN that an op such as argmax swallows are alarms too.
    """
    return _watching(Policy(on_nan, capture, strict))


def allow() -> AbstractContextManager[None]:
    """Declare that non-finite values made in a `with` block are meant, and raise no alarm."""
    return setting(allowed=True)
