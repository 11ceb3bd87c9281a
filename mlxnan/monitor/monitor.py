"""A recording whose evaluations are checked: what `watch`, `explain` and `bisect` share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx

from mlxnan.containment import contained
from mlxnan.core import interrupts
from mlxnan.diagnose import detect, preparation, saved_capture, silent_faults
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.failures import warn, warn_once
from mlxnan.graph.nodes import Evaluation, Graph, Var
from mlxnan.graph.walk import walk
from mlxnan.history.sources import EvaluationHistory
from mlxnan.monitor.mask_fast_path import MaskFastPath
from mlxnan.monitor.policy import Policy
from mlxnan.record import evaluations
from mlxnan.record.lazy import LiveValue
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused, thread
from mlxnan.report.report import Report
from mlxnan.report.words import counted
from mlxnan.sampling import earlier_draws

_UNCHECKED = (
    "{}() was compiled before the watch began, so it is not checked for silent faults. "
    "Compile it inside the block, or with mlxnan.compile."
)


class Monitor:
    """Gets each evaluation from its recorder. Inner blocks may take over its policy for a while.

    With `sees_all`, its own policy hears of every alarm first, whatever inner blocks do with it.
    """

    # May it run the Python of a function that was compiled before the recording, with no alarm?
    traces_again = False

    def __init__(
        self,
        policy: Policy,
        from_start: bool = False,
        sees_all: bool = False,
        effort: DiagnosisOptions | None = None,
    ) -> None:
        self._effort = replace(effort or DiagnosisOptions(), on_origin=self.announce)
        self.recorder = Recorder(self, from_start)
        self.policy, self._sees_all = policy, sees_all
        self.evaluations = self.arrays = 0
        self._inner = threading.local()
        self._history = EvaluationHistory()
        self._fast_path = MaskFastPath()
        self._unchecked: set[str] = set()
        self.recorder.preview = self._preview

    def __call__(self, evaluation: Evaluation) -> None:
        """An evaluation without values has not run, and has an index out of range."""
        number = self.evaluations + 1
        when, report = f"evaluation {number:,}", None
        effort = self._inner.effort = self._effort.restarted()
        if evaluation.values:
            self.evaluations, self.arrays = number, self.arrays + len(evaluation.values)
            _remember_draws(evaluation)
            if not self._fast_path.excuse(evaluation):
                report = detect.examine(evaluation, when, self.is_new, effort)
            self._fast_path.note(evaluation)
        if (
            evaluation.inspection is not None
            and evaluation.inspection.bad_index
            and evaluation.values
        ):
            report = None  # it has had its alarm, and the program chose to go on
        elif report is None:
            report = silent_faults.report_silent_fault(
                evaluation.inspection, when, self.is_new, effort
            )
        evaluation.inspection = None
        if report is not None:
            self.alarm(self._history.add_to(report, evaluation, number), evaluation)
        if evaluation.values:
            self._history.note(evaluation, number)

    def _preview(self, evaluation: Evaluation, slots: list[LiveValue]) -> None:
        """Strictness is never given up to an inner block."""
        inner: Policy | None = getattr(self._inner, "policy", None)
        strict = self.policy.strict or (inner is not None and inner.strict)
        if not strict and not self._fast_path.is_wanted:
            return
        known = {slot.var: slot.array for slot in slots if slot.array is not None}
        evaluation.ending = self._fast_path.cut(evaluation.graph, known)
        if strict:
            self._check_indices(evaluation, known | self._trace_late(evaluation.graph))

    def _check_indices(self, evaluation: Evaluation, known: dict[Var, mx.array]) -> None:
        inspection = evaluation.inspection = silent_faults.inspect(
            evaluation.graph, evaluation.wanted, known
        )
        if inspection is not None and inspection.bad_index:
            evaluations.flush(self.recorder)  # an earlier fault comes first
            self(replace(evaluation, ending=None))

    def _trace_late(self, graph: Graph) -> dict[Var, mx.array]:
        """Looks into calls that were compiled before the recording. Gives what they had frozen."""
        late = [node for node in walk(graph.nodes) if node.late_trace is not None]
        allowed = [node for node in late if node.options["is_pure"] or self.traces_again]
        for name in {node.options["name"] for node in set(late) - set(allowed)} - self._unchecked:
            self._unchecked.add(name)
            warn(_UNCHECKED.format(name))
        part = Graph({}, allowed)
        with contained("tracing again"):
            preparation.add_missing_traces(part)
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

    def alarm(self, report: Report, evaluation: Evaluation) -> None:
        policies = [policy for policy in self.policies() if policy.is_new(report)]
        for folder in dict.fromkeys(policy.capture for policy in policies):
            report = saved_capture.save_capture(
                report, evaluation, folder, self._inner.effort.budget
            )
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
            evaluations.flush(self.recorder)


def _remember_draws(evaluation: Evaluation) -> None:
    try:
        earlier_draws.remember(evaluation)
    except Exception as error:
        warn_once("remembering random draws", error)


def current() -> Monitor | None:
    """The watcher that checks this thread's evaluations."""
    listener = thread.recorder.listener if thread.recorder else None
    return listener if isinstance(listener, Monitor) else None


@contextmanager
def running(monitor: Monitor) -> Iterator[None]:
    """Check this thread's evaluations for a block."""
    with recording(monitor.recorder):
        try:
            yield
        except Exception:
            interrupts.raise_undelivered()  # the better account of a failed `memoryview`
            raise
        monitor.catch_up()
